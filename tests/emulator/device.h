// What kernels see in place of CUDA's built-ins and of kernels/common/ptx.cuh. Put before each module's source.
#define DRAFTREE_PTX
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include <algorithm>
#include <utility>

#include "machine.h"

#define KERNEL(threads, blocks) static void
#define INLINE inline
#define OUT_OF_LINE static
#define OFFSET_OF offsetof
#define DYNAMIC_SHARED(name) unsigned char* name = machine.shared
#define __global__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx (Dim{machine.thread, 0, 0})
#define blockIdx (machine.block)
#define blockDim (Dim{machine.threads, 1, 1})
#define gridDim (machine.grid)

typedef unsigned u32;
typedef unsigned long long u64;
struct alignas(8) float2 { float x, y; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { u32 x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline u32 max(u32 a, u32 b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float quick_exp2(float x) { return exp2f(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __uint_as_float(bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline int __float2int_rn(float value) { return value == value ? lrintf(value) : 0; }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= (((u64)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
inline u32 select_bytes(u32 low, u32 high, u32 selector) {
  u32 result = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; i++)
    if (selector >> 4 * i & 8) result = result >> 8 * i & 128 ? result | 255u << 8 * i : result & ~(255u << 8 * i);
  return result;
}
inline u32 or_masked(u32 a, u32 b, u32 mask) { return a | (b & mask); }
template <class T>
T whole(T value) { return value; }
inline u32 dot_bytes(u32 a, u32 b) {
  u32 sum = 0;
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}
inline u32 opaque(u32 value) { return value; }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
template <class T>
T atomicAdd(T* at, int step) { return std::exchange(*at, *at + step); }
inline void atomicMin(u64* at, u64 value) { *at = value < *at ? value : *at; }

inline __m128 widen(u32 pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); }
inline u32 narrow(__m128 values) { return _mm_cvtsi128_si32(_mm_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
inline u32 pack_halves(float low, float high) { return narrow(_mm_setr_ps(low, high, 0, 0)); }
inline float2 unpack_halves(u32 pair) { return {widen(pair)[0], widen(pair)[1]}; }
inline u32 halves_fma(u32 a, u32 b, u32 c) { return narrow(_mm_fmadd_ps(widen(a), widen(b), widen(c))); }
inline u32 halves_mul(u32 a, u32 b) { return narrow(widen(a) * widen(b)); }
inline u32 halves_add(u32 a, u32 b) { return narrow(widen(a) + widen(b)); }
inline u32 halves_subtract(u32 a, u32 b) { return narrow(widen(a) - widen(b)); }
inline u32 halves_peak(u32 peaks, u32 b) { return narrow(_mm_max_ps(widen(peaks), widen(b & 0x7fff7fff))); }
inline u32 both_halves(u32 pair, int which) { return (pair >> 16 * which & 0xffff) * 0x10001; }

// Every lane's `value`, by lane.
template <class T>
const T* from_all_lanes(const T& value) {
  static_assert(sizeof(T) <= EXCHANGE_BYTES);
  return (const T*)meet_warp(&value, sizeof value);
}
template <class T>
T __shfl_sync(u32, T value, int lane, int width = 32) { return from_all_lanes(value)[machine.thread & 31 & -width | lane & width - 1]; }
template <class T>
T __shfl_xor_sync(u32, T value, int distance) { return from_all_lanes(value)[(machine.thread ^ distance) & 31]; }
inline u32 __ballot_sync(u32, bool vote) {
  const bool* votes = from_all_lanes(vote);
  u32 bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= (u32)votes[lane] << lane;
  return bits;
}
inline u32 redux_max(u32 value) {
  const u32* values = from_all_lanes(value);
  return *std::max_element(values, values + 32);
}
inline bool __any_sync(u32 lanes, bool vote) { return __ballot_sync(lanes, vote); }
inline bool __all_sync(u32 lanes, bool vote) { return !__any_sync(lanes, !vote); }
inline void __syncwarp() { from_all_lanes(0); }
inline int __syncthreads_count(bool vote) { return meet_block(0, machine.threads, vote); }
inline void __syncthreads() { __syncthreads_count(false); }
inline void sync_first_threads(int count) { meet_block(1, count, false); }
inline void sync_two_groups(int barrier) { meet_block(barrier, 256, false); }
inline void arrive_two_groups(int barrier) { arrive_at_block(barrier, 256); }
inline u64 nanoseconds_now() { return __rdtsc(); }
inline void __nanosleep(int) { pause_thread(); }

struct Fragments { u32 a[4], b[2]; };

// c += a · b, where b(column, i) gives slots 2i and 2i + 1 of a column.
template <class Column>
void multiply_fragments(float (&c)[4], const Fragments* lanes, Column b) {
  int g = machine.thread % 32 / 4, t = machine.thread % 4;
  auto eight = [](auto pair, int first) {
    return _mm256_cvtph_ps(_mm_setr_epi32(pair(first), pair(first + 1), pair(first + 2), pair(first + 3)));
  };
  for (int i = 0; i < 4; i++) {
    auto row = [&](int pair) { return lanes[4 * g + pair % 4].a[i / 2 + pair / 4 * 2]; };
    auto column = [&](int pair) { return b(2 * t + i % 2, pair); };
    __m256 sums = eight(row, 0) * eight(column, 0) + eight(row, 4) * eight(column, 4);
    c[i] += ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
  }
}
[[gnu::noinline]] static void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const Fragments* lanes = from_all_lanes(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  multiply_fragments(c, lanes, [&](int column, int pair) { return lanes[4 * column + pair % 4].b[pair / 4]; });
}
inline void mma_m16n8k8(float (&c)[4], u32 a0, u32 a1, u32 b) { mma_m16n8k16(c, {a0, a1, 0, 0}, b, 0); }
[[gnu::noinline]] static void mma_m16n8k16_f16(u32 (&c)[2], const u32 (&a)[4], u32 b0, u32 b1) {
  float wide[4] = {widen(c[0])[0], widen(c[0])[1], widen(c[1])[0], widen(c[1])[1]};
  mma_m16n8k16(wide, a, b0, b1);
  c[0] = pack_halves(wide[0], wide[1]), c[1] = pack_halves(wide[2], wide[3]);
}
inline void mma_m16n8k8_f16(u32 (&c)[2], u32 a0, u32 a1, u32 b) { mma_m16n8k16_f16(c, {a0, a1, 0, 0}, b, 0); }
// The dot product of so many pairs of signed bytes, eight at a time.
inline int dot_int8(const void* a, const void* b, int count) {
  __m128i sums = {};
  auto eight = [](const void* bytes, int at) { return _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)((const char*)bytes + at))); };
  for (int at = 0; at < count; at += 8) sums = _mm_add_epi32(sums, _mm_madd_epi16(eight(a, at), eight(b, at)));
  sums = _mm_hadd_epi32(sums, sums);
  return _mm_cvtsi128_si32(_mm_hadd_epi32(sums, sums));
}
[[gnu::noinline]] static void mma_m16n8k32_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const Fragments* lanes = from_all_lanes(Fragments{{a[0], a[2], a[1], a[3]}, {b0, b1}});
  int g = machine.thread % 32 / 4, t = machine.thread % 4;
  for (int i = 0; i < 16; i++) c[i / 4] += dot_int8(lanes[4 * g + i % 4].a + i / 8 * 2, lanes[4 * (2 * t + i / 4 % 2) + i % 4].b, 8);
}
inline void mma_m8n8k16_int8(int& c0, int& c1, u32 a, u32 b) {
  int c[4] = {c0, c1};
  mma_m16n8k32_int8(c, {a, 0, 0, 0}, b, 0);
  c0 = c[0], c1 = c[1];
}
template <bool BY_ROWS>
[[gnu::noinline]] void mma_m8n8k4(float (&c)[8], uint2 a, uint2 b) {
  const Fragments* lanes = from_all_lanes(Fragments{{a.x, a.y}, {b.x, b.y}});
  int lane = machine.thread % 32;
  auto member = [&](int index) { return lanes[(lane & 12) + index % 4 + index / 4 * 16]; };
  auto half = [](const u32* words, int index) { return widen(words[index / 2])[index % 2]; };
  for (int i = 0; i < 8; i++) {
    int row = (lane & 1) + (i & 2) + lane / 16 * 4, column = (i & 4) + (lane & 2) + (i & 1);
    for (int k = 0; k < 4; k++)
      c[i] += half(member(row).a, k) * (BY_ROWS ? half(member(column / 4 * 4 + k).b, column % 4) : half(member(column).b, k));
  }
}

// The half at an index of the outer and the inner dimension, of an operand that a warpgroup reads from shared memory.
template <bool BY_ROWS>
const unsigned short* described_half(u64 descriptor, int outer, int inner) {
  auto field = [&](int shift) { return (descriptor >> shift & 0x3fff) << 4; };
  u32 at = field(0);
  if (descriptor >> 62 == 0) at += inner / 8 * field(16) + outer / 8 * field(32) + outer % 8 * 16 + inner % 8 * 2;
  else {
    int row = BY_ROWS ? inner : outer, column = BY_ROWS ? outer : inner;
    at += row / 8 * field(32) + row % 8 * 128 + column / 64 * field(16) + column % 64 * 2;
    at ^= at >> 3 & 0x70;
  }
  return (const unsigned short*)(machine.shared + at);
}
template <bool BY_ROWS>
u32 described_pair(u64 descriptor, int outer, int pair) {
  const unsigned short* low = described_half<BY_ROWS>(descriptor, outer, 2 * pair);
  return *low | (BY_ROWS ? *described_half<BY_ROWS>(descriptor, outer, 2 * pair + 1) : low[1]) << 16;
}
template <bool BY_ROWS = false, int GROUPS>
[[gnu::noinline]] void wgmma(float (&c)[GROUPS][4], const u32 (&a)[4], u64 b) {
  const Fragments* lanes = from_all_lanes(Fragments{{a[0], a[1], a[2], a[3]}});
  for (int n = 0; n < GROUPS; n++)
    multiply_fragments(c[n], lanes, [&](int column, int pair) { return described_pair<BY_ROWS>(b, 8 * n + column, pair); });
}
template <int PANELS>
void wgmma_by_rows(float (&c)[PANELS][8][4], const u32 (&a)[4], u64 b) { wgmma<true>((float (&)[8 * PANELS][4])c, a, b); }
inline void wgmma_from_shared(float (&c)[8][4], u64 a, u64 b, bool accumulates) {
  if (!accumulates) memset(c, 0, sizeof c);
  int row = machine.thread % 128 / 32 * 16 + machine.thread % 32 / 4, t = machine.thread % 4;
  auto word = [&](int i) { return described_pair<false>(a, row + i % 2 * 8, t + i / 2 * 4); };
  wgmma(c, {word(0), word(1), word(2), word(3)}, b);
}
[[gnu::noinline]] static void wgmma_int8(int (&c)[16][4], uint2 a, uint2 b, bool accumulates) {
  if (!accumulates) memset(c, 0, sizeof c);
  int row = machine.thread % 128 / 32 * 16 + machine.thread % 32 / 4, t = machine.thread % 4;
  for (int i = 0; i < 128; i++) {
    auto sixteen = [&](uint2 words, int outer) { return described_half<false>((u64)words.y << 32 | words.x, outer, i / 64 * 8); };
    c[i / 4 % 16][i % 4] += dot_int8(sixteen(a, row + i / 2 % 2 * 8), sixteen(b, i / 4 % 16 * 8 + 2 * t + i % 2), 16);
  }
}

inline uint4 ldmatrix_x4(const void* lane_row) {
  const u32* const* rows = from_all_lanes((const u32*)lane_row);
  int g = machine.thread % 32 / 4, t = machine.thread % 4;
  return {rows[g][t], rows[8 + g][t], rows[16 + g][t], rows[24 + g][t]};
}
inline uint4 ldmatrix_x4_transposed(const void* lane_row) {
  const unsigned short* const* rows = from_all_lanes((const unsigned short*)lane_row);
  int g = machine.thread % 32 / 4, t = machine.thread % 4;
  auto pair = [&](int first) { return rows[first + 2 * t][g] | (u32)rows[first + 2 * t + 1][g] << 16; };
  return {pair(0), pair(8), pair(16), pair(24)};
}
inline u32 shared_address(const void* pointer) { return (const unsigned char*)pointer - machine.shared; }

struct Mbarrier { int arrivals : 12, pending : 12, parity : 8, bytes; };
inline void mbarrier_count(u64* at, int arrivals, int bytes) {
  Mbarrier& barrier = *(Mbarrier*)at;
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (barrier.pending == 0 && barrier.bytes == 0) barrier.pending = barrier.arrivals, barrier.parity ^= 1;
  machine.idle_turns = 0;
}
inline void mbarrier_init(u64* at, int arrivals) { *(Mbarrier*)at = {arrivals, arrivals, 0, 0}; }
inline void mbarrier_arrive(u64* at) { mbarrier_count(at, 1, 0); }
inline void mbarrier_expect_bytes(u64* at, int bytes) { mbarrier_count(at, 1, bytes); }
template <bool>
bool mbarrier_passed(u64* at, int parity) { return ((Mbarrier*)at)->parity != parity || (pause_thread(), false); }

// Copies end at once, so the emulator finds wrong addresses and counts, but not a missing wait.
inline void copy_aligned(void* to, const void* from, u32 bytes) {
  if (((u64)to | (u64)from | bytes) % 16) fail("a copy is not aligned");
  if (shared_address(to) + bytes > machine.shared_bytes) fail("a copy overruns shared memory");
  memcpy(to, from, bytes);
}
inline void cp_async_16(void* to, const void* from) { copy_aligned(to, from, 16); }
inline void cp_async_16_once(void* to, const void* from) { copy_aligned(to, from, 16); }
inline uint4 load_once(const void* from) { return *(const uint4*)from; }
inline void cp_async_arrive(u64* barrier) { mbarrier_arrive(barrier); }
inline void bulk_copy(void* to, const void* from, int bytes, u64* barrier, bool) {
  copy_aligned(to, from, bytes);
  mbarrier_count(barrier, 0, -bytes);
}
inline void prefetch_line(const void* from) { *(const volatile char*)from; }
inline void bulk_prefetch(const void* from, u32 bytes) { prefetch_line((const char*)from + bytes - 1); }

inline void cp_async_commit() {}
inline void cp_async_wait_all() {}
template <int> void cp_async_wait() {}
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void fence_async_proxy() {}
inline void griddep_launch_dependents() {}
inline void griddep_wait() {}
inline void scheduling_fence() {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <class Sums> void pin_registers(Sums&) {}
template <int> void wgmma_wait() {}
template <int> void take_registers() {}
template <int> void give_up_registers() {}

template <class... Arguments>
Kernel describe(void (*kernel)(Arguments...)) {
  static const ArgumentShape shapes[] = {{sizeof(Arguments), alignof(Arguments)}..., {}};
  return {(void*)kernel, shapes, [](void* function, void** arguments) {
    [&]<size_t... I>(std::index_sequence<I...>) {
      ((void (*)(Arguments...))function)(*(Arguments*)arguments[I]...);
    }(std::index_sequence_for<Arguments...>());
  }};
}
