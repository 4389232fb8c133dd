// What the router leaves for the experts' matmuls.
#include "common/pass.cuh"

constexpr int MAX_EXPERTS = 512;

// A row's use of its expert of some rank. The shared expert has the last rank.
struct Term {
  int row, rank;

  INLINE int packed() const { return row | rank << 16; }
  static INLINE Term unpacked(int word) { return {word & 0xffff, word >> 16}; }
};

// A *group* is up to `group_rows` terms of one expert: that expert, their count, and then the terms. The shared
// expert's groups come first.
constexpr int GROUP_HEADING = 2;

struct Routes {
  int *groups, *group_count;
  int* experts;          // by term
  float* weights;        // by term
  float* inverse_norms;  // by row
  u8* is_needed;         // by expert, for the host
  int rows, group_rows, most_groups;

  // Terms lie as the slices of a product do, so whoever reads that adds a row's experts in the order of their ranks.
  INLINE int index(Term term) const { return term.rank * rows + term.row; }
  INLINE int* group(int index) const { return groups + index * (GROUP_HEADING + group_rows); }
};
MIRRORED(Routes);
