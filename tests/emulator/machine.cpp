// Runs a block's threads as fibres on one host thread. x86-64 only.
#include "machine.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>

Machine machine;

// Saves the registers that a call must keep on this stack, and resumes another.
extern "C" void switch_stack(void** saved, void* resumed);
asm(R"(.text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

namespace {
// The odd size keeps the stacks' tops out of one cache set.
constexpr size_t STACK_BYTES = (64 << 10) + 320;
constexpr long DEADLOCK_TURNS = 10'000'000;

struct Meeting { int arrived, round, votes[2]; };
struct Warp {
  Meeting meeting;
  alignas(16) unsigned char exchange[2][32 * EXCHANGE_BYTES];
};

alignas(16) unsigned char stacks[MAX_THREADS][STACK_BYTES];
alignas(128) unsigned char shared[228 << 10];
void *stack_tops[MAX_THREADS], *host_stack;
bool finished[MAX_THREADS];
int running;
Warp warps[MAX_THREADS / 32];
Meeting barriers[4];
const Kernel* current_kernel;
void** current_arguments;

// Goes round the warp while its lanes get somewhere, and on to the next warp when they do not.
void switch_thread() {
  int from = machine.thread, to = from;
  do {
    if (++machine.idle_turns > DEADLOCK_TURNS) fail("deadlock");
    to = machine.idle_turns % 33 == 0 ? (to + 32) % machine.threads : (to & ~31) | (to + 1) % 32;
  } while (finished[to]);
  machine.thread = to;
  if (to != from) switch_stack(&stack_tops[from], stack_tops[to]);
}

void thread_main() {
  current_kernel->invoke(current_kernel->function, current_arguments);
  finished[machine.thread] = true;
  machine.idle_turns = 0;
  if (--running == 0) switch_stack(&stack_tops[machine.thread], host_stack);
  switch_thread();
}

void arrive(Meeting& meeting, int count) {
  machine.idle_turns = 0;
  if (++meeting.arrived == count) meeting.arrived = 0, meeting.votes[++meeting.round % 2] = 0;
}

void meet(Meeting& meeting, int count) {
  int round = meeting.round;
  arrive(meeting, count);
  while (meeting.round == round) switch_thread();
}

void run_block() {
  for (int thread = 0; thread < machine.threads; thread++) {
    void** top = (void**)(stacks[thread] + STACK_BYTES) - 8;
    top[6] = (void*)thread_main;
    stack_tops[thread] = top, finished[thread] = false;
  }
  // On a card, shared memory holds whatever an earlier block left.
  memset(shared, 0xff, machine.shared_bytes);
  memset(current_kernel->statics, 0xff, current_kernel->statics_end - current_kernel->statics);
  watch_block();
  running = machine.threads, machine.thread = 0, machine.idle_turns = 0;
  switch_stack(&host_stack, stack_tops[0]);
  for (const Meeting& barrier : barriers)
    if (barrier.arrived) fail("a block ended with threads counted at a barrier");
  end_copies();
}
}  // namespace

void fail(const char* message) {
  fprintf(stderr, "emulator: %s (kernel %s, block %d,%d,%d, thread %d)\n", message, current_kernel ? current_kernel->name : "none",
          machine.block.x, machine.block.y, machine.block.z, machine.thread);
  abort();
}

void pause_thread() { switch_thread(); }

const void* meet_warp(const void* value, size_t bytes) {
  Warp& warp = warps[machine.thread / 32];
  unsigned char* values = warp.exchange[warp.meeting.round % 2];
  memcpy(values + machine.thread % 32 * bytes, value, bytes);
  meet(warp.meeting, 32);
  return values;
}

int meet_block(int barrier, int count, bool vote) {
  int& votes = barriers[barrier].votes[barriers[barrier].round % 2];
  votes += vote;
  meet(barriers[barrier], count);
  return votes;
}

void arrive_at_block(int barrier, int count) { arrive(barriers[barrier], count); }

void run_grid(const Kernel& kernel, void** arguments, Dim grid, int threads, unsigned shared_bytes, bool is_early) {
  watch_kernel(is_early);
  current_kernel = &kernel, current_arguments = arguments;
  machine = {grid, {}, threads, 0, shared, shared_bytes, 0};
  for (Dim& block = machine.block; block.z < grid.z; block.z++)
    for (block.y = 0; block.y < grid.y; block.y++)
      for (block.x = 0; block.x < grid.x; block.x++) run_block();
  end_of_kernel();
}
