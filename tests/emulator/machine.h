// The emulated multiprocessor, as kernels and the driver both see it. One block runs at a time, its threads as fibres.
#pragma once
#include <stddef.h>

struct Dim { int x, y, z; };

struct Machine {
  Dim grid, block;
  int threads, thread;
  unsigned char* shared;
  unsigned shared_bytes;
  long idle_turns;  // switches since any thread last got anywhere
};
extern Machine machine;

struct ArgumentShape { size_t size, alignment; };

struct Kernel {
  void* function;
  const ArgumentShape* argument_shapes;  // ends with one of no size
  void (*invoke)(void* function, void** arguments);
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

void run_grid(const Kernel& kernel, void** arguments, Dim grid, int threads, unsigned shared_bytes);
