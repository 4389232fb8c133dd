// What changes from one pass to the next. It lives in device memory, so that one graph serves every pass.
// src/backend/cuda/pass.rs writes it. A pass over prompts may have more than MAX_ROWS rows.
//
//     Pass | Member, one for each text | each member's lists: pages, depths, parents, mask, and routes or a path
#include "common/base.cuh"

constexpr int MAX_ROWS = 256;

enum Rule : int { GREEDY, SAMPLE, SHARED_NOISE, GIVEN };

// One text's part of a pass. Its functions take a row of its own, counted from `first_row`. A launch may have room for more
// members than the pass has, and those have no rows.
struct Member {
  int start, rows, first_row, first_node;
  int slot, log_offset;
  int first_chunk;  // among those of delta_chunks.cu
  Rule rule;
  int top_k;
  float temperature, top_p, min_p;
  int step_count, mask_stride;
  // Where each list begins, in bytes from this member. Zero means that there is none.
  int pages_at, depths_at, parents_at, mask_at, steps_at;

  INLINE const u8* list(int at) const { return (const u8*)this + at; }
  INLINE bool is_tree() const { return depths_at; }
  // Null if the text's pages are the first ones, in order.
  INLINE const u32* pages() const { return pages_at ? (const u32*)list(pages_at) : nullptr; }
  INLINE int parent(int node) const { return list(parents_at)[node]; }
  // A commit's path, as `step_count` nodes.
  INLINE const u8* path() const { return list(steps_at); }
  // A tree's routes. See delta_tree.cu.
  INLINE const u32* routes() const { return (const u32*)list(steps_at); }
  // The nodes that a row of a tree sees, by depth.
  INLINE const u8* mask_row(int row) const { return list(mask_at) + row * mask_stride; }
  INLINE int position(int row) const { return start + (is_tree() ? list(depths_at)[row] : row); }
};
MIRRORED(Member);

struct Pass {
  int rows, top;
  // By row.
  u8 owners[MAX_ROWS];
  u16 sources[MAX_ROWS];
  u64 noise[MAX_ROWS];  // under GIVEN, the row's token

  INLINE const Member* member(int index) const { return (const Member*)(this + 1) + index; }
  // The member that a row of the pass belongs to.
  INLINE const Member* owner(int row) const {
    const Member* own = member(owners[min(row, MAX_ROWS - 1)]);
    while (row >= MAX_ROWS && row >= own->first_row + own->rows) own++;
    return own;
  }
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
