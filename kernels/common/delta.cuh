// What a delta-net layer keeps: each slot's committed state, and a log of the trees that were evaluated last.
#include "common/pass.cuh"

constexpr int HEAD = 128;
// The tokens before the current one that the convolution spans.
constexpr int HISTORY = 3;

// A head's state is stored as fragments of sums: [16 value columns][8 keys][lane] float4. This is where the first fragment
// is of one of the 256 threads that hold it.
INLINE int first_fragment(u32 thread) { return thread / 32 * (HEAD / 8 * 32) + thread % 32; }

// By a warp: rms(output / √128) ⊙ weight ⊙ silu(z), for one head.
INLINE float4 gated_output(float4 output, float4 weight, float4 z, float epsilon) {
  output = output * rsqrtf(HEAD);
  return output * rsqrtf(across_lanes(dot4(output, output), Sum()) / HEAD + epsilon) * weight * silu4(z);
}

// With several layers, each follows the one before, and the states of a slot's layers follow those of the slot before.
//     state   [value head][128 × 128], then the convolution's last inputs [HISTORY][channels], oldest first
//     log     [node]: convolution input [channels] | k [key head], as a `SpreadKey` | δ [value head][128] | beta, decay [value head][2]
struct DeltaLayer {
  float *state, *log;
  u64 slot_stride;  // in floats
  int key_heads, value_heads, log_nodes, log_pitch;

  INLINE int channels() const { return (2 * key_heads + value_heads) * HEAD; }
  INLINE float* history() const { return state + value_heads * HEAD * HEAD; }
  INLINE float* input(int node) const { return log + (u64)node * log_pitch; }
  INLINE int key_offset(int key_head) const { return channels() + key_head * HEAD; }
  INLINE float* delta(int node, int head) const { return input(node) + channels() + (key_heads + head) * HEAD; }
  INLINE float2* gates(int node) const { return (float2*)delta(node, value_heads); }
  // From here on the state and the nodes are those of one member.
  INLINE void turn_to(const Member* member) { state += member->slot * slot_stride, log += (u64)member->log_offset * log_pitch; }
  INLINE void skip(int layers) {
    state += (u64)layers * (value_heads * HEAD * HEAD + HISTORY * channels());
    log += (u64)layers * log_nodes * log_pitch;
  }
};
MIRRORED(DeltaLayer);
