// Keeps the ring full.
#include "matmul/stream.cuh"

// Mirrors `MOST_PLAIN_CHUNK_BYTES` in src/backend/cuda/tiling.rs.
constexpr int MOST_PLAIN_CHUNK_BYTES = 28 << 10;

// A chunk of a block's share, and its slot.
struct Chunk {
  const u8 *records, *operand;
  int bytes;
  u8* slot;
};

// Goes through a block's chunks, once for each slab of rows. A producer runs alone, with nothing to hide its latencies, and
// would fall behind the consumers if it worked out more than this for each chunk.
template <class Ask>
INLINE void each_chunk(Stream& stream, const Weights& weights, const Operand& operand, int rows, Ask ask) {
#pragma unroll 1
  for (int first_row = 0, index = 0; first_row < rows; index++) {
    Span span = stream.share[index];
    if (span.chunks == 0) first_row += ROWS, index = -1;
    Chunk chunk{weights.records + span.offset, operand.chunk_at(first_row, span.first_chunk), span.strips * span.record_bytes};
#pragma unroll 1
    for (int left = span.chunks; left > 0; left--, stream.place.advance(stream.slots)) {
      chunk.slot = stream.slot_at(stream.place.slot);
      ask(chunk);
      chunk.records += chunk.bytes, chunk.operand += CHUNK_BYTES;
    }
  }
}

#if COPY_KIND == COPY_BULK
// By one thread, which need not wait for the kernels before. Memory serves requests in order, and even a load that hits
// in L2 queues behind them. With whole rings in flight, that takes 5 µs on an H100, and some blocks get far more than
// others. So a block keeps in flight only what fills the bus, and less while the kernels before it still run.
INLINE void produce_weights(Stream stream, const Weights& weights, const Operand& operand, int rows, const Pacing& pacing) {
  Bytes next = pacing.start_of_next_share();
  RingPlace oldest{stream.slots - pacing.running, -1};
  bool is_waiting = true;
  each_chunk(stream, weights, operand, rows, [&](const Chunk& chunk) {
    int slot = stream.place.slot;
    while (is_waiting && slot >= pacing.waiting && !stream.ring.is_filled({slot - pacing.waiting, 0}))
      is_waiting = !stream.operands[0].has_passed(0);
    if (slot + 1 == stream.slots) is_waiting = false;
    stream.ring.acquire(oldest), oldest.advance(stream.slots);
    stream.ring.open(stream.place, chunk.bytes);
    stream.ring.copy(slot, chunk.slot + OPERAND_BYTES, chunk.records, chunk.bytes, true);
  });
  // Any earlier, the next matrix would delay the end of this one.
  for (int in_flight = pacing.running; in_flight > 1; in_flight--) stream.ring.acquire(oldest), oldest.advance(stream.slots);
  prefetch(next.first, next.count);
}

// By another warp. The wait is in the loop so that the first copy is all prepared before it.
INLINE void produce_operand(Stream stream, const Weights& weights, const Operand& operand, int rows) {
  int last_of_first = min(stream.slots, stream.share[0].chunks) - 1;
  each_chunk(stream, weights, operand, rows, [&](const Chunk& chunk) {
    u64* barrier = &stream.operands[stream.place.slot].state;
    if (lane_index() == 0) stream.ring.wait_for_room(stream.place), mbarrier_expect_bytes(barrier, OPERAND_BYTES);
    wait_for_earlier_kernels();
    if (lane_index() == 0) bulk_copy(chunk.slot, chunk.operand, OPERAND_BYTES, barrier, false);
    __syncwarp();
    if (PRODUCER_FINDS_NORMS && stream.place.lap == 0 && stream.place.slot == last_of_first) stream.inverse_norms.find(operand, rows);
  });
}
#else
// By the copying threads.
INLINE void produce(Stream stream, const Weights& weights, const Operand& operand, int rows, const Pacing& pacing) {
  each_chunk(stream, weights, operand, rows, [&](const Chunk& chunk) {
#if COPY_KIND == COPY_PLAIN
    InFlight<MOST_PLAIN_CHUNK_BYTES> records;
    InFlight<OPERAND_BYTES> rows_chunk;
    records.load(chunk.records, chunk.bytes, true);
    rows_chunk.load(chunk.operand, OPERAND_BYTES, false);
    stream.ring.wait_for_room(stream.place);
    records.store(chunk.slot + OPERAND_BYTES, chunk.bytes);
    rows_chunk.store(chunk.slot, OPERAND_BYTES);
#else
    stream.ring.wait_for_room(stream.place);
    stream.ring.copy(stream.place.slot, chunk.slot + OPERAND_BYTES, chunk.records, chunk.bytes, true);
    stream.ring.copy(stream.place.slot, chunk.slot, chunk.operand, OPERAND_BYTES, false);
#endif
    stream.ring.close(stream.place.slot);
  });
  Bytes next = pacing.start_of_next_share();
  prefetch(next.first, next.count);
#if COPY_KIND == COPY_ASYNC
  cp_async_wait_all();
#endif
}
#endif
