// What a block's producer and consumers have in common: its share of the matrix, and the ring that this comes through.
#include "common/registers.cuh"
#include "common/ring.cuh"

constexpr int CONSUMER_WARPS = 8;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * 32;
// The sums of a whole slab need the producers' registers, and only a whole warpgroup can give those up.
constexpr bool TRADES_REGISTERS = COPY_KIND == COPY_BULK && ROWS == SLAB_ROWS;
constexpr int PRODUCER_THREADS = COPYING_THREADS == 1 && !TRADES_REGISTERS ? 32 : 128;
constexpr int GROUPS = ROWS / 8;
constexpr int OPERAND_BYTES = EXPONENT_BYTES + GROUPS * GROUP_BYTES;

// A block's list ends with a span of no chunks.
struct __align__(16) Span {
  u64 offset;  // of its first record
  int kind, strips, record_bytes;
  int first_chunk, chunks;
  int first_scale;
  int column, columns;  // of the product
  int slice;
  int end_slice;  // the last span of a tile also zeroes the slices that the tile does not use
};
MIRRORED(Span);

struct Weights {
  const u8* records;
  const float* row_scales;
  const Span* spans;
  int spans_per_block, blocks;

  INLINE const Span* own_spans() const { return spans + blockIdx.x * spans_per_block; }
};
MIRRORED(Weights);

// A block's spans. The first few are kept in shared memory, since the block would otherwise stall between them.
struct Share {
  static constexpr int NEAR_SPANS = 8;
  Span near[NEAR_SPANS];
  const Span* all;

  // By the whole block, which must then synchronise.
  INLINE void load(const Weights& weights) {
    if (threadIdx.x == 0) all = weights.own_spans();
    if (threadIdx.x < min(weights.spans_per_block, NEAR_SPANS) * (int)(sizeof(Span) / 16))
      ((uint4*)near)[threadIdx.x] = ((const uint4*)weights.own_spans())[threadIdx.x];
  }
  INLINE const Span& operator[](int index) const { return index < NEAR_SPANS ? near[index] : all[index]; }
};

// One over the RMS of each row, if the operand is normed, and otherwise one. A producer warp finds them while it has
// nothing to ask for, as the consumers need them only when they store.
struct InverseNorms {
  float4 fours[MAX_ROWS / 4];
  Barrier<32> ready;

  INLINE void find(const Operand& operand, int rows) {
    constexpr int BATCH = 5;
    int parts = (operand.width + SQUARED_COLUMNS - 1) / SQUARED_COLUMNS;
    auto inverse = [&](float squares) { return operand.squares ? rsqrtf(squares / operand.width + operand.epsilon) : 1; };
#pragma unroll 1
    for (int four = lane_index(); 4 * four < rows; four += 32) {
      float4 squares = zero4(), loaded[BATCH];
#pragma unroll 1
      for (int first = 0; operand.squares && first < parts; first += BATCH) {
#pragma unroll
        for (int i = 0; i < BATCH; i++)
          loaded[i] = first + i < parts ? load4(operand.squares + (first + i) * MAX_ROWS + 4 * four) : zero4();
#pragma unroll
        for (int i = 0; i < BATCH; i++) squares = squares + loaded[i];
      }
      fours[four] = make_float4(inverse(squares.x), inverse(squares.y), inverse(squares.z), inverse(squares.w));
    }
    ready.arrive();
  }

  INLINE const float* wait() {
    ready.wait(0);
    return (const float*)fours;
  }
};

struct Stream {
  Ring<CONSUMER_WARPS>& ring;
  const Share& share;
  InverseNorms& inverse_norms;
  Barrier<1>& started;  // passed once the consumers have their operand
  u8* memory;  // each slot holds the operand's chunk, then the records
  int slots, slot_bytes;
  RingPlace place;

  INLINE u8* slot_at(int slot) const { return memory + slot * slot_bytes; }
  INLINE u32* codebook() const { return (u32*)slot_at(slots); }
};
