// What a block's producer and consumers have in common: its share of the matrix, and the ring that this comes through.
#include "common/registers.cuh"
#include "common/ring.cuh"

constexpr int CONSUMER_WARPS = 8;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * 32;
// The sums of a whole slab need the producers' registers, and only a whole warpgroup can give those up.
constexpr bool TRADES_REGISTERS = COPY_KIND == COPY_BULK && ROWS == SLAB_ROWS;
constexpr int PRODUCER_THREADS = COPY_KIND == COPY_BULK && !TRADES_REGISTERS ? 64 : 128;
constexpr int GROUPS = ROWS / 8;
constexpr int OPERAND_BYTES = EXPONENT_BYTES + GROUPS * GROUP_BYTES;

// A block's list ends with a span of no chunks, whose offset is the end of its share.
struct __align__(16) Span {
  u64 offset;  // of its first record
  int kind, strips, record_bytes;
  int first_chunk, chunks;
  int first_scale;
  int column, columns;  // of the product
  int slice, slices;    // its own, and those of its tile
};
MIRRORED(Span);

struct Bytes {
  const u8* first;
  int count;
};

struct Weights {
  const u8* records;
  const float* row_scales;
  const Span* spans;
  int spans_per_block, blocks;

  INLINE const Span* own_spans() const { return spans + blockIdx.x * spans_per_block; }
  // From the start of the span that the block takes first.
  INLINE Bytes own_share() const {
    u64 first = own_spans()->offset;
    return {records + first, (int)(own_spans()[spans_per_block - 1].offset - first)};
  }
};
MIRRORED(Weights);

// How a block asks for weights.
struct Pacing {
  Weights next;
  int prefetch_bytes;
  int waiting, running;  // the most chunks in flight before its operand is there, and after

  // Memory would idle while the next matmul's blocks start, so each block ends by asking these into L2.
  INLINE Bytes start_of_next_share() const {
    Bytes share = blockIdx.x < next.blocks ? next.own_share() : Bytes{};
    return {share.first, min(share.count, prefetch_bytes)};
  }
};
MIRRORED(Pacing);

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

// One over the RMS of each row, if the operand is normed, and otherwise one. The consumers need them only when they store.
// The operand's producer finds them while it has nothing to ask for, which is long enough for 32 rows. Otherwise the
// consumers do, while they wait for their first chunk.
constexpr bool PRODUCER_FINDS_NORMS = COPY_KIND == COPY_BULK && ROWS <= 32;

struct InverseNorms {
  __align__(8) float of_row[MAX_ROWS];
  Barrier<PRODUCER_FINDS_NORMS ? 32 : CONSUMER_THREADS> ready;

  // A warp takes 32 rows. Four lanes share four rows, and each adds every fourth chunk's squares.
  INLINE void find(const Operand& operand, int rows) {
    constexpr int BATCH = 10;
    int lane = opaque(threadIdx.x) % 32;
    if (int first_row = PRODUCER_FINDS_NORMS ? 0 : 32 * uniform_warp(); first_row < rows) {
      int row = first_row + lane / 4 * 4;
      float4 squares = zero4(), loaded[BATCH];
#pragma unroll 1
      for (int first = lane % 4; operand.squares && row < rows && first < operand.chunks; first += 4 * BATCH) {
#pragma unroll
        for (int i = 0; i < BATCH; i++)
          loaded[i] = first + 4 * i < operand.chunks ? load4(operand.squares + (first + 4 * i) * MAX_ROWS + row) : zero4();
#pragma unroll
        for (int i = 0; i < BATCH; i++) squares = squares + loaded[i];
      }
      float own = one_of(sum_across_lanes<1, 4>(squares), lane % 4);
      of_row[first_row + lane] = operand.squares ? rsqrtf(__fdividef(own, operand.width) + operand.epsilon) : 1;
    }
    ready.arrive();
  }

  INLINE const float* wait() {
    ready.wait(0);
    return of_row;
  }
};

struct Stream {
  Ring<CONSUMER_WARPS>& ring;
  const Share& share;
  InverseNorms& inverse_norms;
  Barrier<1>* operands;  // by slot. With bulk copies, the ring's own barriers count only the weights.
  u8* memory;  // each slot holds the operand's chunk, then the records
  int slots, slot_bytes;
  RingPlace place;

  INLINE u8* slot_at(int slot) const { return memory + slot * slot_bytes; }
  INLINE u32* codebook() const { return (u32*)slot_at(slots); }

  // These are about the slot at `place`.
  INLINE void acquire() {
    ring.acquire(place);
    if constexpr (COPY_KIND == COPY_BULK) operands[place.slot].wait(place.lap);
  }
  INLINE bool is_filled() { return ring.is_filled(place) & (COPY_KIND != COPY_BULK || operands[place.slot].has_passed(place.lap)); }
};
