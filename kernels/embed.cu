// Decodes rows of an embedding, which come from the host as the file has them: a seventh of the bytes, for Q4_K. The values have
// the bits that src/format/quants gives them. The host defines EACH_TYPE(X), as X(code, type). Limited by latency.
#include "weights/k.cuh"
#include "weights/short.cuh"

// A thread owns one value.
KERNEL(256, 4) embed(const u8* blocks, int kind, int count, float scale, float* values) {
  int index = blockIdx.x * 256 + threadIdx.x;
  if (index >= count) return;
  switch (kind) {
#define DECODE(code, Type) \
  case code: values[index] = Type::value(blocks + index / Type::BLOCK_VALUES * Type::BLOCK_BYTES, index % Type::BLOCK_VALUES) * scale; break;
    EACH_TYPE(DECODE)
  }
}
