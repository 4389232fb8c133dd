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
[[gnu::no_sanitize("thread")]] inline void atomicMin(u64* at, u64 value) { *at = value < *at ? value : *at; }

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

// These are in tensor_cores.cpp.
void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1);
void mma_m16n8k16_f16(u32 (&c)[2], const u32 (&a)[4], u32 b0, u32 b1);
void mma_m16n8k32_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1);
template <bool BY_ROWS> void mma_m8n8k4(float (&c)[8], uint2 a, uint2 b);
template <bool BY_ROWS> void wgmma_groups(float (*c)[4], int groups, const u32 (&a)[4], u64 b);
void wgmma_from_shared(float (&c)[8][4], u64 a, u64 b, bool accumulates);
void wgmma_int8(int (&c)[16][4], uint2 a, uint2 b, bool accumulates);

inline void mma_m16n8k8(float (&c)[4], u32 a0, u32 a1, u32 b) { mma_m16n8k16(c, {a0, a1, 0, 0}, b, 0); }
inline void mma_m16n8k8_f16(u32 (&c)[2], u32 a0, u32 a1, u32 b) { mma_m16n8k16_f16(c, {a0, a1, 0, 0}, b, 0); }
inline void mma_m8n8k16_int8(int& c0, int& c1, u32 a, u32 b) {
  int c[4] = {c0, c1};
  mma_m16n8k32_int8(c, {a, 0, 0, 0}, b, 0);
  c0 = c[0], c1 = c[1];
}
template <int GROUPS>
void wgmma(float (&c)[GROUPS][4], const u32 (&a)[4], u64 b) { wgmma_groups<false>(c, GROUPS, a, b); }
template <int PANELS>
void wgmma_by_rows(float (&c)[PANELS][8][4], const u32 (&a)[4], u64 b) { wgmma_groups<true>((float (*)[4])c, 8 * PANELS, a, b); }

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

inline void mbarrier_init(u64* at, int arrivals) { *(Mbarrier*)at = {arrivals, arrivals, 0, 0}; }
inline void mbarrier_arrive(u64* at) { ((Mbarrier*)at)->count(1, 0); }
inline void mbarrier_expect_bytes(u64* at, int bytes) { ((Mbarrier*)at)->count(1, bytes); }
template <bool>
bool mbarrier_passed(u64* at, int parity) {
  return ((Mbarrier*)at)->parity != parity || (pause_thread(), land_copies_for((Mbarrier*)at), false);
}

inline void cp_async_16(void* to, const void* from) { start_copy(to, from); }
inline void cp_async_16_once(void* to, const void* from) { start_copy(to, from); }
inline void cp_async_commit() { close_copy_group(); }
template <int PENDING> void cp_async_wait() { wait_for_copies(PENDING); }
inline void cp_async_wait_all() { close_copy_group(), wait_for_copies(0); }
inline void cp_async_arrive(u64* barrier) { arrive_after_copies((Mbarrier*)barrier); }
inline void bulk_copy(void* to, const void* from, int bytes, u64* barrier, bool) { start_bulk_copy(to, from, bytes, (Mbarrier*)barrier); }
inline uint4 load_once(const void* from) { return *(const uint4*)from; }
// A prefetch must name memory that exists, but it cannot race.
[[gnu::no_sanitize("thread")]] inline void prefetch_line(const void* from) { *(const volatile char*)from; }
inline void bulk_prefetch(const void* from, u32 bytes) { prefetch_line((const char*)from + bytes - 1); }

inline void __threadfence() { watch_fence(); }
inline void __threadfence_block() {}
inline void fence_async_proxy() { fence_bulk_copies(); }
inline void griddep_launch_dependents() { watch_trigger(); }
inline void griddep_wait() { watch_wait(); }
inline void scheduling_fence() {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <class Sums> void pin_registers(Sums&) {}
template <int> void wgmma_wait() {}
template <int> void take_registers() {}
template <int> void give_up_registers() {}

template <class... Arguments>
Kernel describe(const char* name, void (*kernel)(Arguments...)) {
  static const ArgumentShape shapes[] = {{sizeof(Arguments), alignof(Arguments)}..., {}};
  return {name, (void*)kernel, shapes, [](void* function, void** arguments) {
    [&]<size_t... I>(std::index_sequence<I...>) {
      ((void (*)(Arguments...))function)(*(Arguments*)arguments[I]...);
    }(std::index_sequence_for<Arguments...>());
  }, __bss_start, _end};
}
