// Types, reductions, and the hand-over from one kernel to the next.
//
// The host defines, from the card's variant: MMA_KIND, COPY_KIND, EARLY_LAUNCH, HALF_SUMS and SLAB_ROWS.
// The host replaces each line `MIRRORED(Name);` with assertions that the struct is laid out as its twin in
// src/backend/cuda/arguments.rs is.
// Every sum here has one fixed order, and the sources are compiled without contraction: `fmaf` is written where meant.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define MMA_SHUFFLES 0
#define MMA_K4 1
#define MMA_K8 2
#define MMA_K16 3
#define MMA_WARPGROUP 4
// Volta's shape of instruction, which the portable kernels imitate. See common/mma.cuh.
#define QUADPAIRS (MMA_KIND <= MMA_K4)

#define COPY_PLAIN 0
#define COPY_ASYNC 1
#define COPY_BULK 2

#include "common/ptx.cuh"

constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950409f;

INLINE int lane_index() { return threadIdx.x % 32; }
INLINE int warp_index() { return threadIdx.x / 32; }
// The same, in a form that tells the compiler that all lanes agree, and so take one branch.
INLINE int uniform_warp() { return __shfl_sync(ALL_LANES, warp_index(), 0); }

// Keeps a constant in a register, where the assembler would rebuild it for each use. threadIdx.y is always zero, but
// the assembler cannot know that.
INLINE u32 in_register(u32 constant) { return constant | threadIdx.y; }

// With early launch (programmatic dependent launch) a kernel starts while those before it still run. Until it has
// waited, it must write nothing, and may read only what no kernel of its program writes (weights, the pass, committed state).
// If the kernel before it waited before it let this one start, it need only keep clear of that kernel's inputs and results.
INLINE void let_next_kernel_start() {
#if EARLY_LAUNCH
  griddep_launch_dependents();
#endif
}
INLINE void wait_for_earlier_kernels() {
#if EARLY_LAUNCH
  griddep_wait();
#endif
}

// Sixteen bytes from global to shared memory. Where the copy is asynchronous, the caller waits for it.
INLINE void copy_piece(void* to, const void* from) {
  if constexpr (COPY_KIND == COPY_PLAIN) *(uint4*)to = *(const uint4*)from;
  else cp_async_16(to, from);
}

INLINE float4 zero4() { return make_float4(0, 0, 0, 0); }
INLINE float4 load4(const float* at) { return *(const float4*)at; }
INLINE float4 as_float4(const float (&v)[4]) { return make_float4(v[0], v[1], v[2], v[3]); }
INLINE void store4(float* at, float4 v) { *(float4*)at = v; }
INLINE float4 operator+(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }
INLINE float4 operator*(float4 a, float4 b) { return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w); }
INLINE float4 operator*(float4 a, float b) { return make_float4(a.x * b, a.y * b, a.z * b, a.w * b); }
INLINE float4 fma4(float4 a, float b, float4 c) {
  return make_float4(fmaf(a.x, b, c.x), fmaf(a.y, b, c.y), fmaf(a.z, b, c.z), fmaf(a.w, b, c.w));
}
INLINE float4 fma4(float4 a, float4 b, float4 c) {
  return make_float4(fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w));
}
INLINE float dot4(float4 a, float4 b, float sum = 0) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}
INLINE float magnitude4(float4 v) { return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))); }
template <class Four>
INLINE auto one_of(const Four& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

INLINE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }
INLINE float sigmoid(float x) { return __fdividef(1, 1 + quick_exp2(-LOG2_E * x)); }
INLINE float4 sigmoid4(float4 v) { return make_float4(sigmoid(v.x), sigmoid(v.y), sigmoid(v.z), sigmoid(v.w)); }
INLINE float4 silu4(float4 v) { return v * sigmoid4(v); }

struct Sum {
  template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};
struct Highest {
  INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
  INLINE u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

// Combines the lanes whose indices differ only in the bits from FIRST up to, but not including, END.
template <int FIRST = 1, int END = 32, class T, class Combine>
INLINE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = FIRST; distance < END; distance *= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

template <int FIRST, int END>
INLINE float4 sum_across_lanes(float4 v) {
  auto sum = [](float value) { return across_lanes<FIRST, END>(value, Sum()); };
  return make_float4(sum(v.x), sum(v.y), sum(v.z), sum(v.w));
}

INLINE u32 warp_max(u32 value) {
#if MMA_KIND >= MMA_K16
  return redux_max(value);
#else
  return across_lanes(value, [](u32 a, u32 b) { return max(a, b); });
#endif
}

// Zero must be neutral for `combine`. Every thread of the block calls this, and gets the result.
template <class T, class Combine>
INLINE T across_block(T value, Combine combine) {
  __shared__ T of_warp[32];
  value = across_lanes(value, combine);
  __syncthreads();
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  return across_lanes(lane_index() < blockDim.x / 32 ? of_warp[lane_index()] : T(0), combine);
}

// One array for all, whose address then takes one register.
INLINE volatile int& parking_place(int id) {
  __shared__ int places[8][8];
  return places[id][opaque(threadIdx.x) / 32];
}

// A value that all of a warp shares and seldom needs, kept in shared memory through a loop that takes every register.
// Unlike a spill, it cannot be pushed out of the cache by the weights that stream by. Each `ID` has its own place.
template <int ID>
struct Parked {
  static INLINE volatile int& place() { return parking_place(ID); }
  INLINE Parked(int value) { *this = value; }
  INLINE void operator=(int value) {
    __syncwarp();
    if (lane_index() == 0) place() = value;
    __syncwarp();
  }
  INLINE operator int() const { return place(); }
};

template <bool IS_PARKED, int ID>
struct Parking { typedef int Type; };
template <int ID>
struct Parking<true, ID> { typedef Parked<ID> Type; };
template <bool IS_PARKED, int ID>
using ParkedIf = typename Parking<IS_PARKED, ID>::Type;
