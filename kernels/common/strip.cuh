// Where the records of 32 weight rows are. src/backend/cuda/bands.rs lists a matrix's strips, in bands of four.
#include "common/base.cuh"

// A band that is short of strips repeats its last one, with no columns.
struct __align__(16) Strip {
  u64 offset;  // of its first record
  u32 stride;  // from one chunk's record to the next
  int kind, record_bytes, first_scale;
  int column, columns;  // of the product
};
MIRRORED(Strip);
