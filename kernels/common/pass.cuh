// What changes from one pass to the next. It lives in device memory, so that one graph serves every pass.
// src/backend/cuda/pass.rs writes it. Only a tree has nodes and a route; a prompt may have more than MAX_ROWS rows.
#include "common/base.cuh"

constexpr int MAX_ROWS = 256;

enum Rule : int { GREEDY, SAMPLE, SHARED_NOISE, GIVEN };

struct Pass {
  int start, rows, first_node, is_tree;
  int step_count, mask_stride;
  Rule rule;
  int top, top_k;
  float temperature, top_p, min_p;
  u8 parents[MAX_ROWS], depths[MAX_ROWS];  // by node
  u16 sources[MAX_ROWS];                   // by row
  u64 noise[MAX_ROWS];                     // by row; under GIVEN, the row's token

  // A commit's path, as nodes.
  INLINE const u16* steps() const { return (const u16*)(this + 1); }
  // A tree has its routes there (see delta_tree.cu), and `step_count` is their length in the same units.
  INLINE const u32* routes() const { return (const u32*)(this + 1); }
  // The nodes that a row of a tree sees, by depth.
  INLINE const u8* mask_row(int row) const { return (const u8*)(steps() + step_count) + row * mask_stride; }
  INLINE int position(int row) const { return start + (is_tree ? depths[first_node + row] : row); }
};
MIRRORED(Pass);

// Every kernel's first argument.
struct Frame {
  const Pass* pass;
  u64* stamp;  // null, except in a profile

  INLINE const Pass* operator->() const { return pass; }
  INLINE operator const Pass*() const { return pass; }

  INLINE void wait_for_inputs() const {
    wait_for_earlier_kernels();
    if (stamp && threadIdx.x + blockIdx.x + blockIdx.y == 0) atomicMin(stamp, nanoseconds_now());
  }
};
MIRRORED(Frame);
