// Finds races in device memory, which compute-sanitizer does not look for: those between the blocks of one kernel, and those of a
// kernel that starts early with the ones before it. Modules are compiled as for ThreadSanitizer, whose hooks are defined here.
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <vector>

#include "machine.h"

namespace {
// Blocks are numbered in the order that they run, over all kernels.
typedef unsigned BlockNumber;

// Of one byte. `reader` is the first block that read it in the latest kernel that did.
struct History { BlockNumber writer, reader; };

struct Watched {
  size_t start;
  History* histories;
};

struct ThreadState { bool is_early, has_polled, has_acquired; };

// By their ends.
std::map<size_t, Watched> watched;
ThreadState threads[MAX_THREADS];
// A *chain* is a kernel that waited for all earlier work before it let the next one start, and those that have started early since.
BlockNumber block, first_of_kernel, first_of_chain;
bool starts_early, has_waited, extends_chain;
// By block of this kernel.
std::vector<bool> has_fenced;

// A block is ordered after another that fenced its writes and raised a flag, once it has polled and fenced in turn.
bool races_with(BlockNumber other) {
  return other >= first_of_kernel && other != block && !(threads[machine.thread].has_acquired && has_fenced[other - first_of_kernel]);
}

bool is_unfinished(BlockNumber other) { return other >= first_of_chain && other < first_of_kernel; }

template <bool WRITES, bool IS_FLAG>
[[gnu::noinline]] void check(size_t at, size_t bytes) {
  auto memory = watched.upper_bound(at);
  if (memory == watched.end() || at < memory->second.start) return;
  History* histories = memory->second.histories + (at - memory->second.start);
  ThreadState& thread = threads[machine.thread];
  thread.has_polled |= IS_FLAG && !WRITES;
  for (History* history = histories; history < histories + std::min(bytes, memory->first - at); history++) {
    if (thread.is_early && is_unfinished(history->writer)) fail("an access to an earlier kernel's result before the wait for it");
    if (thread.is_early && WRITES && is_unfinished(history->reader)) fail("a write to an earlier kernel's input before the wait for it");
    if (!IS_FLAG && races_with(history->writer)) fail("an access to bytes that another block writes");
    if (!IS_FLAG && WRITES && races_with(history->reader)) fail("a write to bytes that another block reads");
    if (WRITES) history->writer = block;
    else if (history->reader < first_of_kernel) history->reader = block;
  }
}

// Most accesses are to the stacks, shared memory or the machine, which are all this library's own data.
template <bool WRITES, bool IS_FLAG = false>
void access(const void* at, size_t bytes) {
  if (WATCHES_RACES && (at < __bss_start || at >= _end)) check<WRITES, IS_FLAG>((size_t)at, bytes);
}
}  // namespace

void watch_memory(const void* start, size_t bytes) {
  if (!WATCHES_RACES) return;
  void* histories = mmap(nullptr, bytes * sizeof(History), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (histories == MAP_FAILED) fail("no room for the history of an allocation");
  watched[(size_t)start + bytes] = {(size_t)start, (History*)histories};
}

void forget_memory(const void* start, size_t bytes) {
  if (auto memory = watched.extract((size_t)start + bytes)) munmap(memory.mapped().histories, bytes * sizeof(History));
}

void watch_kernel(bool is_early) {
  first_of_kernel = block + 1, starts_early = is_early, has_waited = extends_chain = false;
  if (!is_early) first_of_chain = first_of_kernel;
  has_fenced.clear();
}

void watch_block() {
  block++, has_fenced.push_back(false);
  std::fill_n(threads, machine.threads, ThreadState{starts_early});
}

void watch_read(const void* from, size_t bytes) { access<false>(from, bytes); }

void watch_wait() { threads[machine.thread].is_early = false, has_waited = true; }

void watch_trigger() { extends_chain |= threads[machine.thread].is_early; }

void watch_fence() { has_fenced.back() = true, threads[machine.thread].has_acquired = threads[machine.thread].has_polled; }

// The next kernel waits only for this one.
void end_of_kernel() {
  if (starts_early && !has_waited) fail("a kernel ended without waiting for those before it");
  if (!extends_chain) first_of_chain = first_of_kernel;
}

extern "C" {
#define HOOKS(bytes)                                                                        \
  void __tsan_read##bytes(const void* at) { access<false>(at, bytes); }                     \
  void __tsan_write##bytes(const void* at) { access<true>(at, bytes); }                     \
  void __tsan_volatile_read##bytes(const void* at) { access<false, true>(at, bytes); }      \
  void __tsan_volatile_write##bytes(const void* at) { access<true, true>(at, bytes); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(const void* at, size_t bytes) { access<false>(at, bytes); }
void __tsan_write_range(const void* at, size_t bytes) { access<true>(at, bytes); }
void __tsan_init() {}
}
