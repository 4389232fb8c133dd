// The emulated multiprocessor, as kernels and the driver both see it. One block runs at a time, its threads as fibres.
#pragma once
#include <stddef.h>

constexpr int MAX_THREADS = 1024;

struct Dim { int x, y, z; };

struct Machine {
  Dim grid, block;
  int threads, thread;
  unsigned char* shared;
  unsigned shared_bytes;
  long idle_turns;  // switches since any thread last got anywhere
};
extern Machine machine;

// The linker defines these for each library. Its zeroed data lies between them.
extern "C" char __bss_start[], _end[];

struct ArgumentShape { size_t size, alignment; };

struct Kernel {
  const char* name;
  void* function;
  const ArgumentShape* argument_shapes;  // ends with one of no size
  void (*invoke)(void* function, void** arguments);
  // The zeroed data of the kernel's module, which is all its static shared memory.
  char *statics, *statics_end;
};

struct Mbarrier {
  int arrivals : 12, pending : 12, parity : 8, bytes;

  void count(int arrived, int expected_bytes) {
    pending -= arrived, bytes += expected_bytes;
    if (pending == 0 && bytes == 0) pending = arrivals, parity ^= 1;
    machine.idle_turns = 0;
  }
};

constexpr size_t EXCHANGE_BYTES = 32;

// Waits for the whole warp, and returns all lanes' values side by side.
const void* meet_warp(const void* value, size_t bytes);
// Waits for `count` threads at one of four barriers, and returns how many voted.
int meet_block(int barrier, int count, bool vote);
// Counts as one of those threads, without waiting.
void arrive_at_block(int barrier, int count);
// Lets other threads run.
void pause_thread();
[[noreturn]] void fail(const char* message);

void run_grid(const Kernel& kernel, void** arguments, Dim grid, int threads, unsigned shared_bytes, bool is_early);

// These are in copies.cpp. A copy that is not a bulk one has 16 bytes.
void start_copy(void* to, const void* from);
void close_copy_group();
// Lands the thread's copies, except for its latest groups.
void wait_for_copies(size_t pending_groups);
void arrive_after_copies(Mbarrier* barrier);
void start_bulk_copy(void* to, const void* from, unsigned bytes, Mbarrier* barrier);
void fence_bulk_copies();
void land_copies_for(Mbarrier* barrier);
void end_copies();

// These are in races.cpp.
void watch_memory(const void* start, size_t bytes);
void forget_memory(const void* start, size_t bytes);
void watch_kernel(bool is_early);
void watch_block();
void watch_read(const void* from, size_t bytes);
void watch_wait();
void watch_trigger();
void watch_fence();
void end_of_kernel();
