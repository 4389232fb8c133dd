// Every inline instruction that the kernels use, and nothing else. NVRTC comes without CUDA's headers, and the
// emulator in tests/emulator replaces exactly this file, by defining its guard.
#ifndef DRAFTREE_PTX
#define DRAFTREE_PTX

// `blocks` that must fit a multiprocessor caps the registers, which leaves room for the neighbouring kernels to start.
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void
#define OUT_OF_LINE __device__ __noinline__
#define INLINE __device__ __forceinline__
#define OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)
// Only wgmma's swizzle needs a kilobyte. Static shared memory is padded to this alignment, and a GeForce has none to spare.
#define DYNAMIC_SHARED(name) extern __shared__ __align__(MMA_KIND == MMA_WARPGROUP ? 1024 : 128) u8 name[]

// Only code for one exact architecture may move registers between warps. PTX for a later card does without.
#if defined(__CUDA_ARCH_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr bool CAN_TRADE_REGISTERS = true;
#else
constexpr bool CAN_TRADE_REGISTERS = false;
#endif

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Hides a value from the optimiser, which then cannot work out what follows from it ahead of a loop and hold that in
// registers all through.
INLINE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Stops the assembler from moving loads across this point. The fence never runs, since threadIdx.y is always zero.
INLINE void scheduling_fence() {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p membar.cta;}" ::"r"(threadIdx.y) : "memory");
}

// Halves travel in pairs, as the bits of a u32.
INLINE u32 pack_halves(float low, float high) {
  u32 pair;
#if MMA_KIND >= MMA_K16
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}
INLINE float2 unpack_halves(u32 pair) {
  float2 both;
  asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(both.x), "=f"(both.y) : "r"(pair));
  return both;
}
INLINE u32 halves_fma(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}
INLINE u32 halves_mul(u32 a, u32 b) {
  u32 result;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}
INLINE u32 halves_add(u32 a, u32 b) {
  u32 result;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}
INLINE u32 halves_subtract(u32 a, u32 b) {
  u32 result;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}
// The higher of each half of `peaks` and the magnitude of that of `b`.
INLINE u32 halves_peak(u32 peaks, u32 b) {
#if MMA_KIND >= MMA_K16
  asm("{.reg .b32 size; abs.f16x2 size, %1; max.f16x2 %0, %0, size;}" : "+r"(peaks) : "r"(b));
#else
  asm("{.reg .b32 size, mask; abs.f16x2 size, %1; set.gt.u32.f16x2 mask, size, %0; lop3.b32 %0, mask, size, %0, 0xca;}" : "+r"(peaks) : "r"(b));
#endif
  return peaks;
}
// Written as moves, which the assembler folds into the instruction that reads them.
INLINE u32 both_halves(u32 pair, int which) {
  u32 result;
  if (which == 0) asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(result) : "r"(pair));
  else asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(result) : "r"(pair));
  return result;
}

// Like __byte_perm, but a nibble of 8 or more gives eight copies of the top bit of the byte that it names.
INLINE u32 select_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// a | (b & mask), which the optimiser would take apart.
INLINE u32 or_masked(u32 a, u32 b, u32 mask) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xf8;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
  return result;
}
// Keeps the optimiser from working out each part of a value by itself.
INLINE u32 whole(u32 value) {
  asm("" : "+r"(value));
  return value;
}
INLINE u64 whole(u64 value) {
  asm("" : "+l"(value));
  return value;
}
INLINE u32 dot_bytes(u32 a, u32 b) {
  u32 result;
  asm("dp4a.u32.u32 %0, %1, %2, 0;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

INLINE float quick_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

INLINE u64 nanoseconds_now() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// For bytes that are read once, and that no kernel of the program writes.
INLINE uint4 load_once(const void* from) {
  uint4 v;
  asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}
INLINE void sync_first_threads(int count) { asm volatile("bar.sync 1, %0;" ::"r"(count) : "memory"); }
INLINE void sync_two_groups(int barrier) { asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory"); }
INLINE void arrive_two_groups(int barrier) { asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory"); }
// An RTX 40 is reported to ignore this instruction, so it is not given it.
INLINE void prefetch_line(const void* from) {
#if __CUDA_ARCH__ != 890
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
#endif
}

// sm_70
#define MMA_M8N8K4(B_ORDER)                                                                                        \
  asm("mma.sync.aligned.m8n8k4.row." B_ORDER ".f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, "    \
      "{%0,%1,%2,%3,%4,%5,%6,%7};"                                                                                 \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])             \
      : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y))
template <bool BY_ROWS>
INLINE void mma_m8n8k4(float (&c)[8], uint2 a, uint2 b) {
  if constexpr (BY_ROWS) MMA_M8N8K4("row");
  else MMA_M8N8K4("col");
}

// sm_75
INLINE void mma_m16n8k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(b));
}
INLINE void mma_m16n8k8_f16(u32 (&c)[2], u32 a0, u32 a1, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3}, {%4}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1]) : "r"(a0), "r"(a1), "r"(b));
}
INLINE void mma_m8n8k16_int8(int& c0, int& c1, u32 a, u32 b) {
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};" : "+r"(c0), "+r"(c1) : "r"(a), "r"(b));
}
INLINE uint4 ldmatrix_x4(const void* lane_row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(lane_row)) : "memory");
  return m;
}
INLINE uint4 ldmatrix_x4_transposed(const void* lane_row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(lane_row)) : "memory");
  return m;
}

// sm_80
INLINE void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
INLINE void mma_m16n8k16_f16(u32 (&c)[2], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
INLINE void mma_m16n8k32_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
INLINE u32 redux_max(u32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}
INLINE void cp_async_16(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
// For bytes that are read once, and should leave L2 first.
INLINE void cp_async_16_once(void* to, const void* from) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "l"(policy) : "memory");
}
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
INLINE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
INLINE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
INLINE void cp_async_arrive(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
INLINE void mbarrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
INLINE void mbarrier_arrive(u64* barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier)) : "memory");
}
#define MBARRIER_POLL(HOW)                                                                             \
  asm volatile("{.reg .pred p; mbarrier." HOW ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" \
               : "=r"(passed) : "r"(shared_address(barrier)), "r"(parity) : "memory")
// Only sm_90 and later may sleep.
template <bool MAY_SLEEP>
INLINE bool mbarrier_passed(u64* barrier, u32 parity) {
  u32 passed;
  if constexpr (MAY_SLEEP) MBARRIER_POLL("try_wait");
  else MBARRIER_POLL("test_wait");
  return passed;
}

// sm_90
INLINE void griddep_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void griddep_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void mbarrier_expect_bytes(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}
// An RTX 50 has no hardware for a copy to a cluster's shared memory, and would call the driver, which reserves gigabytes
// for that. The NVRTC of Hopper's day knows only that form.
#if __CUDA_ARCH__ >= 1000
#define OWN_SHARED "shared::cta"
#else
#define OWN_SHARED "shared::cluster"
#endif
// Bytes that are read `once` leave L2 first, so that the weights streaming by do not push out everything else.
INLINE void bulk_copy(void* to, const void* from, u32 bytes, u64* barrier, bool once) {
  u64 policy;
  if (once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.bulk." OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy) : "memory");
}
INLINE void bulk_prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// sm_90a and later
template <int COUNT>
INLINE void take_registers() {
  if constexpr (CAN_TRADE_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void give_up_registers() {
  if constexpr (CAN_TRADE_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// sm_90a
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
// Keeps the compiler from moving a use of an accumulator across a wait.
template <int GROUPS>
INLINE void pin_registers(float (&c)[GROUPS][4]) {
#pragma unroll
  for (int i = 0; i < 4 * GROUPS; i++) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}
template <int GROUPS>
INLINE void pin_registers(int (&c)[GROUPS][4]) {
#pragma unroll
  for (int i = 0; i < 4 * GROUPS; i++) asm volatile("" : "+r"(c[i / 4][i % 4])::"memory");
}

#define SUMS_1(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SUMS_2(i) SUMS_1(i), SUMS_1(i + 1)
#define SUMS_3(i) SUMS_2(i), SUMS_1(i + 2)
#define SUMS_4(i) SUMS_2(i), SUMS_2(i + 2)
#define SUMS_6(i) SUMS_4(i), SUMS_2(i + 4)
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_12(i) SUMS_8(i), SUMS_4(i + 8)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_24(i) SUMS_16(i), SUMS_8(i + 16)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define NAMES_1 "%0,%1,%2,%3"
#define NAMES_2 NAMES_1 ",%4,%5,%6,%7"
#define NAMES_3 NAMES_2 ",%8,%9,%10,%11"
#define NAMES_4 NAMES_3 ",%12,%13,%14,%15"
#define NAMES_6 NAMES_4 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_8 NAMES_6 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_12 NAMES_8 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_16 NAMES_12 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_24 NAMES_16 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                          ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_32 NAMES_24 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
                          ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define DEFINE_WGMMA(GROUPS, N, INPUTS)                                                                       \
  INLINE void wgmma(float (&c)[GROUPS][4], const u32 (&a)[4], u64 b) {                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" NAMES_##GROUPS "}, " INPUTS       \
                 ", 1, 1, 1, 0;" : SUMS_##GROUPS(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));    \
  }
DEFINE_WGMMA(1, 8, "{%4,%5,%6,%7}, %8")
DEFINE_WGMMA(2, 16, "{%8,%9,%10,%11}, %12")
DEFINE_WGMMA(3, 24, "{%12,%13,%14,%15}, %16")
DEFINE_WGMMA(4, 32, "{%16,%17,%18,%19}, %20")
DEFINE_WGMMA(6, 48, "{%24,%25,%26,%27}, %28")
DEFINE_WGMMA(8, 64, "{%32,%33,%34,%35}, %36")
DEFINE_WGMMA(12, 96, "{%48,%49,%50,%51}, %52")
DEFINE_WGMMA(16, 128, "{%64,%65,%66,%67}, %68")
// Unless it `accumulates`, the product replaces the sums.
INLINE void wgmma_from_shared(float (&c)[8][4], u64 a, u64 b, bool accumulates) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %34, 0;"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" NAMES_8 "}, %32, %33, p, 1, 1, 0, 0;}"
               : SUMS_8(0) : "l"(a), "l"(b), "r"((u32)accumulates));
}
#define INTEGERS_1(i) "+r"(c[i][0]), "+r"(c[i][1]), "+r"(c[i][2]), "+r"(c[i][3])
#define INTEGERS_4(i) INTEGERS_1(i), INTEGERS_1(i + 1), INTEGERS_1(i + 2), INTEGERS_1(i + 3)
INLINE void wgmma_int8(int (&c)[16][4], uint2 a, uint2 b, bool accumulates) {
  asm volatile("{.reg .pred p; .reg .b64 a, b; mov.b64 a, {%64, %65}; mov.b64 b, {%66, %67}; setp.ne.u32 p, %68, 0;"
               "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" NAMES_16 "}, a, b, p;}"
               : INTEGERS_4(0), INTEGERS_4(4), INTEGERS_4(8), INTEGERS_4(12) : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y), "r"((u32)accumulates));
}
// The right operand lies by rows, in panels of 64 columns.
#define DEFINE_WGMMA_BY_ROWS(GROUPS, N, INPUTS)                                                               \
  INLINE void wgmma_by_rows(float (&panels)[GROUPS / 8][8][4], const u32 (&a)[4], u64 b) {                    \
    auto& c = (float (&)[GROUPS][4])panels;                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" NAMES_##GROUPS "}, " INPUTS       \
                 ", 1, 1, 1, 1;" : SUMS_##GROUPS(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));    \
  }
DEFINE_WGMMA_BY_ROWS(8, 64, "{%32,%33,%34,%35}, %36")
DEFINE_WGMMA_BY_ROWS(16, 128, "{%64,%65,%66,%67}, %68")
DEFINE_WGMMA_BY_ROWS(24, 192, "{%96,%97,%98,%99}, %100")
DEFINE_WGMMA_BY_ROWS(32, 256, "{%128,%129,%130,%131}, %132")

#endif
