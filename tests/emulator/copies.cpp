// Asynchronous copies to shared memory. A copy spoils its destination when it starts, and lands only when a thread waits
// for it or polls its barrier. So a slot that is refilled too soon, or read too soon, holds NaN bits.
#include <cstring>
#include <set>
#include <vector>

#include "machine.h"

namespace {
struct Copy {
  void* to;
  const void* from;
  unsigned bytes;

  void start() const {
    if (((size_t)to | (size_t)from | bytes) % 16) fail("a copy is not aligned");
    if ((size_t)((unsigned char*)to - machine.shared) + bytes > machine.shared_bytes) fail("a copy overruns shared memory");
    watch_read(from, bytes);
    memset(to, 0xff, bytes);
  }
  void land() const { memcpy(to, from, bytes); }
};

// A thread's small copies, which land in order. They are counted from the start of the block.
struct Queue {
  std::vector<Copy> copies;
  size_t landed = 0;
  std::vector<size_t> group_ends;

  void land_until(size_t end) {
    for (; landed < end; landed++) copies[landed].land();
  }
};

// What a barrier will be told: that a bulk copy has landed, or else that a queue has landed up to `end`.
struct Signal {
  Mbarrier* barrier;
  Copy bulk;
  Queue* queue;
  size_t end;
};

Queue queues[MAX_THREADS];
std::vector<Signal> signals;
// Where bulk copies have landed since the block's last proxy fence. On a card, a refill could overtake the loads from there.
std::set<const void*> unfenced;
}  // namespace

void start_copy(void* to, const void* from) { queues[machine.thread].copies.emplace_back(to, from, 16).start(); }

void close_copy_group() {
  Queue& own = queues[machine.thread];
  own.group_ends.push_back(own.copies.size());
}

void wait_for_copies(size_t pending_groups) {
  Queue& own = queues[machine.thread];
  if (own.group_ends.size() > pending_groups) own.land_until(own.group_ends.rbegin()[pending_groups]);
}

void arrive_after_copies(Mbarrier* barrier) {
  Queue& own = queues[machine.thread];
  signals.push_back({barrier, {}, &own, own.copies.size()});
  machine.idle_turns = 0;
}

void start_bulk_copy(void* to, const void* from, unsigned bytes, Mbarrier* barrier) {
  if (unfenced.contains(to)) fail("a bulk copy refills shared memory with no proxy fence");
  signals.emplace_back(barrier, Copy{to, from, bytes}).bulk.start();
  machine.idle_turns = 0;
}

void fence_bulk_copies() { unfenced.clear(); }

void land_copies_for(Mbarrier* barrier) {
  std::erase_if(signals, [&](const Signal& signal) {
    if (signal.barrier != barrier) return false;
    if (signal.queue) signal.queue->land_until(signal.end), barrier->count(1, 0);
    else signal.bulk.land(), unfenced.insert(signal.bulk.to), barrier->count(0, -signal.bulk.bytes);
    return true;
  });
}

// On a card, what is still under way would land in the shared memory of the next block.
void end_copies() {
  for (const Signal& signal : signals)
    if (!signal.queue) fail("a block ended with a bulk copy under way");
  signals.clear(), unfenced.clear();
  for (int thread = 0; thread < machine.threads; thread++) {
    Queue& queue = queues[thread];
    if (queue.landed < queue.copies.size()) fail("a block ended with a copy under way");
    queue.copies.clear(), queue.group_ends.clear(), queue.landed = 0;
  }
}
