// Keeps the ring full.
#include "matmul/stream.cuh"

// Mirrors `MOST_PLAIN_CHUNK_BYTES` in src/backend/cuda/tiling.rs.
constexpr int MOST_PLAIN_CHUNK_BYTES = 28 << 10;

// Goes through a block's chunks, once for each slab of rows.
struct Cursor {
  Span span;
  int index = 0, chunk = 0, first_row = 0;

  INLINE int chunk_bytes() const { return span.strips * span.record_bytes; }
  INLINE const u8* records_in(const Weights& weights) const { return weights.records + span.offset + (u64)chunk * chunk_bytes(); }
  INLINE const u8* chunk_of(const Operand& operand) const { return operand.chunk_at(first_row, span.first_chunk + chunk); }

  INLINE void advance(const Share& share) {
    if (++chunk < span.chunks) return;
    chunk = 0, span = share[++index];
    if (span.chunks == 0) span = share[index = 0], first_row += ROWS;
  }
};

// Memory would idle while the small kernels between two matmuls run, so each block ends by asking for the start of its
// share of the next matrix.
INLINE void prefetch_share(const Weights& weights, int bytes) {
  if (blockIdx.x >= weights.blocks) return;
  for (const Span* span = weights.own_spans(); bytes > 0 && span->chunks > 0; span++) {
    int span_bytes = span->chunks * span->strips * span->record_bytes;
    prefetch(weights.records + span->offset, min(bytes, span_bytes));
    bytes -= span_bytes;
  }
}

// With early launch, a block loads weights while the kernels before it are still making its operand. A whole lap at once
// would queue ahead of those kernels' few loads, so it asks at about half of the memory's speed.
constexpr int EARLY_CYCLES_PER_KIB = 70;

// By one consumer thread, once the operand is there: asks for the operand's part of the ring's first lap.
INLINE void ask_for_first_operands(const Stream& stream, const Operand& operand, int rows) {
  Cursor at{stream.share[0]};
  for (int slot = 0; slot < stream.slots && at.first_row < rows; slot++, at.advance(stream.share))
    stream.ring.copy(slot, stream.slot_at(slot), at.chunk_of(operand), OPERAND_BYTES, false);
  stream.started.arrive();
}

// By the producer threads, of which only some may copy.
INLINE void produce(Stream stream, const Weights& weights, const Operand& operand, int rows, bool copies) {
  auto ask_for_weights = [&](const Cursor& at) {
    int bytes = at.chunk_bytes(), slot = stream.place.slot;
    stream.ring.open(stream.place, bytes + OPERAND_BYTES);
    stream.ring.copy(slot, stream.slot_at(slot) + OPERAND_BYTES, at.records_in(weights), bytes, true);
  };

  Cursor next{stream.share[0]};
  auto step = [&] { next.advance(stream.share), stream.place.advance(stream.slots); };
  auto ask_for_laps = [&](int laps) {
    for (; next.first_row < rows && stream.place.lap < laps; step()) {
#if COPY_KIND == COPY_PLAIN
      InFlight<MOST_PLAIN_CHUNK_BYTES> records;
      InFlight<OPERAND_BYTES> rows_chunk;
      int bytes = next.chunk_bytes(), slot = stream.place.slot;
      records.load(next.records_in(weights), bytes, true);
      rows_chunk.load(next.chunk_of(operand), OPERAND_BYTES, false);
      stream.ring.open(stream.place, 0);
      records.store(stream.slot_at(slot) + OPERAND_BYTES, bytes);
      rows_chunk.store(stream.slot_at(slot), OPERAND_BYTES);
      stream.ring.close(slot);
#else
      ask_for_weights(next);
      stream.ring.copy(stream.place.slot, stream.slot_at(stream.place.slot), next.chunk_of(operand), OPERAND_BYTES, false);
      stream.ring.close(stream.place.slot);
#endif
    }
  };

  if (copies && EARLY_LAUNCH) {
    for (u32 due = cycles_now(); next.first_row < rows && stream.place.lap == 0; step()) {
      while ((int)(cycles_now() - due) < 0 && !stream.started.has_passed(0)) {}
      ask_for_weights(next);
      due += EARLY_CYCLES_PER_KIB * (next.chunk_bytes() >> 10);
    }
  } else if (copies) {
    ask_for_laps(1);
  }
  if (warp_index() == CONSUMER_WARPS) {
    __syncwarp();
    wait_for_earlier_kernels();
    stream.inverse_norms.find(operand, rows);
  }
  if (copies) ask_for_laps(1 << 30);
}
