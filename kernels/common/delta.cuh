// What a delta-net layer keeps: its committed state, and a log of the tree that was evaluated last.
#include "common/base.cuh"

constexpr int HEAD = 128;
// The tokens before the current one that the convolution spans.
constexpr int HISTORY = 3;

// Where a head's state has the cell of a key and a value column, in floats. Keys 4i to 4i + 3 are adjacent, and the
// order lets the threads of delta_tree.cu load their shares with whole sectors.
INLINE int state_cell(u32 key, u32 column) {
  int pair = column % 64 / 2, thread = pair / 4 * 32 + key % 32 / 4 * 4 + pair % 4;
  return ((column / 64 * 8 + column % 2 * 4 + key / 32) * 256 + thread) * 4 + key % 4;
}

// With several layers, each follows the one before.
//     state   [value head][128 × 128], then the convolution's last inputs [HISTORY][channels], oldest first
//     log     [node]: convolution input [channels] | k [key head][128] | δ [value head][128] | beta, decay [value head][2]
struct DeltaLayer {
  float *state, *log;
  int key_heads, value_heads, log_nodes, log_pitch;

  INLINE int channels() const { return (2 * key_heads + value_heads) * HEAD; }
  INLINE float* history() const { return state + value_heads * HEAD * HEAD; }
  INLINE float* input(int node) const { return log + (u64)node * log_pitch; }
  INLINE float* key(int node, int head) const { return input(node) + channels() + head % key_heads * HEAD; }
  INLINE float* delta(int node, int head) const { return input(node) + channels() + (key_heads + head) * HEAD; }
  INLINE float2* gates(int node) const { return (float2*)delta(node, value_heads); }
  INLINE void skip(int layers) {
    state += (u64)layers * (value_heads * HEAD * HEAD + HISTORY * channels());
    log += (u64)layers * log_nodes * log_pitch;
  }
};
MIRRORED(DeltaLayer);
