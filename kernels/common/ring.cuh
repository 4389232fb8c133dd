// A ring of slots in shared memory, which producer threads fill from global memory and consumer warps drain.
// The three kinds of copy differ only here.
#include "common/base.cuh"

constexpr int MAX_SLOTS = 16;
// A bulk copy takes one thread. Otherwise each thread moves 16 bytes at a time, and it takes many to fill the bus.
constexpr int COPYING_THREADS = COPY_KIND == COPY_BULK ? 1 : 128;

// Before sm_80 there are no hardware barriers, so these count arrivals and never reset. Lap -1 has passed at the start.
template <int ARRIVALS>
struct Barrier {
  u64 state;

#if COPY_KIND == COPY_PLAIN
  INLINE void init() { state = 0; }
  INLINE void arrive() {
    __threadfence_block();
    atomicAdd((u32*)&state, 1);
  }
  INLINE bool has_passed(u32 lap) {
    bool passed = *(volatile u32*)&state >= (lap + 1) * ARRIVALS;
    __threadfence_block();
    return passed;
  }
  INLINE void wait(u32 lap) {
    while (!has_passed(lap)) __nanosleep(20);
  }
#else
  INLINE void init() { mbarrier_init(&state, ARRIVALS); }
  INLINE void arrive() { mbarrier_arrive(&state); }
  INLINE bool has_passed(u32 lap) { return mbarrier_passed<false>(&state, lap & 1); }
  INLINE void wait(u32 lap) {
    while (!mbarrier_passed<COPY_KIND == COPY_BULK>(&state, lap & 1)) {}
  }
#endif
};

// By the whole block, which must then synchronise. A warp's lanes would set up their barriers one after another, which
// takes over a microsecond for a ring. So each warp takes few, and the first none, as it has loads to wait for.
template <int ARRIVALS>
INLINE void init_barriers(Barrier<ARRIVALS>* barriers, int count) {
#pragma unroll 1
  for (int index = uniform_warp() - 1; index >= 0 && index < count; index += blockDim.x / 32 - 1)
    if (lane_index() == 0) barriers[index].init();
}

// By the copying threads: starts bringing bytes into L2.
INLINE void prefetch(const u8* from, int bytes) {
#if COPY_KIND == COPY_BULK
  constexpr int PIECE = 16384;
  for (int at = 0; at < bytes; at += PIECE) bulk_prefetch(from + at, min(PIECE, bytes - at));
#else
  for (int at = threadIdx.x % COPYING_THREADS * 128; at < bytes; at += COPYING_THREADS * 128) prefetch_line(from + at);
#endif
}

// Up to MOST_BYTES on their way through the copying threads' registers, for the cards that have no asynchronous copies.
// All their loads are in flight at once, and can be made before there is a slot to put them in.
template <int MOST_BYTES>
struct InFlight {
  static constexpr int STRIDE = COPYING_THREADS * 16, PIECES = (MOST_BYTES + STRIDE - 1) / STRIDE;
  uint4 pieces[PIECES];

  template <class Move>
  INLINE void each(int bytes, Move move) {
    int first = threadIdx.x % COPYING_THREADS * 16;
#pragma unroll
    for (int i = 0; i < PIECES; i++)
      if (i * STRIDE < bytes - first) move(pieces[i], first + i * STRIDE);
  }
  INLINE void load(const u8* from, int bytes, bool read_once) {
    each(bytes, [&](uint4& piece, int at) { piece = read_once ? load_once(from + at) : *(const uint4*)(from + at); });
  }
  INLINE void store(u8* to, int bytes) {
    each(bytes, [&](uint4& piece, int at) { *(uint4*)(to + at) = piece; });
  }
};

struct RingPlace {
  int slot = 0, lap = 0;

  INLINE void advance(int slots) {
    if (++slot == slots) slot = 0, lap++;
  }
};

// One lane could release a slot for its warp, but compute-sanitizer cannot follow that across a hardware barrier.
constexpr int RELEASING_LANES = COPY_KIND == COPY_PLAIN ? 1 : 32;

template <int CONSUMER_WARPS>
struct Ring {
  Barrier<COPYING_THREADS> filled[MAX_SLOTS];
  Barrier<CONSUMER_WARPS * RELEASING_LANES> drained[MAX_SLOTS];

  // By the whole block.
  INLINE void init(int slots) {
    init_barriers(filled, slots), init_barriers(drained, slots);
#if COPY_KIND == COPY_BULK
    if (threadIdx.x >= 32) fence_async_proxy();
#endif
    __syncthreads();
  }

  // A consumer's loads may still be queued when its arrival is counted. A bulk copy goes through another proxy, and without
  // the fence would overtake them where another kernel keeps the multiprocessor busy.
  INLINE void wait_for_room(RingPlace place) {
    drained[place.slot].wait(place.lap - 1);
    if (COPY_KIND == COPY_BULK && place.lap > 0) fence_async_proxy();
  }

#if COPY_KIND == COPY_BULK
  // A slot is filled once so many bytes have been copied to it.
  INLINE void open(RingPlace place, int bytes) {
    wait_for_room(place);
    mbarrier_expect_bytes(&filled[place.slot].state, bytes);
  }
#endif

  // Plain loads go through `InFlight` instead.
  INLINE void copy(int slot, u8* to, const u8* from, int bytes, bool read_once) {
#if COPY_KIND == COPY_BULK
    bulk_copy(to, from, bytes, &filled[slot].state, read_once);
#elif COPY_KIND == COPY_ASYNC
    constexpr int STRIDE = COPYING_THREADS * 16;
    int first = threadIdx.x % COPYING_THREADS * 16;
    // Ten rounds take a chunk of most types, with no arithmetic between their copies.
    constexpr int ROUNDS = 10;
#pragma unroll 1
    for (to += first, from += first, bytes -= first; bytes > 0; to += ROUNDS * STRIDE, from += ROUNDS * STRIDE, bytes -= ROUNDS * STRIDE)
#pragma unroll
      for (int at = 0; at < ROUNDS * STRIDE; at += STRIDE) {
        if (at < bytes && read_once) cp_async_16_once(to + at, from + at);
        if (at < bytes && !read_once) cp_async_16(to + at, from + at);
      }
#endif
  }

  // For the other kinds of copy, a slot is filled once each copying thread has closed it.
  INLINE void close(int slot) {
#if COPY_KIND == COPY_ASYNC
    cp_async_arrive(&filled[slot].state);
#elif COPY_KIND == COPY_PLAIN
    filled[slot].arrive();
#endif
  }

  // Every consumer warp acquires and releases every slot in turn.
  INLINE void acquire(RingPlace place) { filled[place.slot].wait(place.lap); }
  // Acquires a slot if that takes no waiting.
  INLINE bool is_filled(RingPlace place) { return filled[place.slot].has_passed(place.lap); }

  INLINE void release(RingPlace place) {
    __syncwarp();
    if (lane_index() < RELEASING_LANES) drained[place.slot].arrive();
  }
};
