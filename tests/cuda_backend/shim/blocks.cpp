// Runs a grid block by block, with a fibre for each thread.
//
// A thread runs until it must wait, and a warp until all of it waits at the block's barrier, so
// threads drift as far apart as CUDA allows. Threads that meet must all be at the same call: a
// shuffle or a barrier that only some of them reach is an error.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "machine.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

Clock clock;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
// The odd part keeps the stacks' tops out of each other's cache sets.
constexpr size_t kStackBytes = (128 << 10) + 4096 + 320;

enum class Waits { kForShuffle, kForWarp, kForBlock, kForever };

struct Fibre {
  void* context[5];
  bool started;
  Waits waits;
  Site site;
  uint64_t value;
};

Fibre fibres[kMostThreads];
void* scheduler[5];
const std::function<void()>* body;
uint32_t ticks;

// Callers must not assume that these leave any register or variable alone.
#if __has_attribute(noipa)
#define OPAQUE __attribute__((noipa))
#else
#define OPAQUE __attribute__((noinline))
#endif

// The builtins switch stacks without the system call that swapcontext makes.
OPAQUE void jump(void** to) { __builtin_longjmp(to, 1); }

OPAQUE void switch_to(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

Fibre& wait(Waits waits, Site site) {
  Fibre& self = fibres[threadIdx.x];
  self.waits = waits;
  self.site = site;
  switch_to(self.context, scheduler);
  return self;
}

void fibre_main() {
  for (;;) {
    (*body)();
    wait(Waits::kForever, {"the kernel's end", 0});
  }
}

OPAQUE void start_fibre() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (context.uc_stack.ss_sp == MAP_FAILED) fail("no memory for a stack");
  context.uc_stack.ss_size = kStackBytes - threadIdx.x % 64 * 64;
  makecontext(&context, fibre_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

void resume(unsigned thread) {
  threadIdx.x = thread;
  Fibre& fibre = fibres[thread];
  if (fibre.started) return switch_to(scheduler, fibre.context);
  fibre.started = true;
  start_fibre();
}

std::vector<unsigned> in_order(unsigned count) {
  static std::minstd_rand random;
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0u);
  if (machine.order == Order::kDescending) std::reverse(numbers.begin(), numbers.end());
  if (machine.order == Order::kShuffled) std::shuffle(numbers.begin(), numbers.end(), random);
  return numbers;
}

void require_together(const Fibre& a, const Fibre& b) {
  if (a.waits == b.waits && a.site.file == b.site.file && a.site.line == b.site.line) return;
  const auto where = [](const Fibre& fibre) {
    return "thread " + std::to_string(&fibre - fibres) + " is at " + fibre.site.file + ":" +
           std::to_string(fibre.site.line);
  };
  fail("divergence: " + where(a) + ", and " + where(b));
}

void run_warp(unsigned warp) {
  Fibre* const lanes = fibres + warp * kWarp;
  const std::vector<unsigned> order = in_order(kWarp);
  for (;;) {
    for (const unsigned lane : order) resume(warp * kWarp + lane);
    for (unsigned lane = 1; lane < kWarp; ++lane) require_together(lanes[0], lanes[lane]);
    if (lanes->waits == Waits::kForShuffle) {
      for (unsigned lane = 0; lane < kWarp; ++lane) {
        const unsigned other = lane ^ static_cast<unsigned>(lanes->site.line);
        if (lane < other) std::swap(lanes[lane].value, lanes[other].value);
      }
    } else if (lanes->waits == Waits::kForWarp) {
      clock.warp_barrier[warp] = ++ticks;
    } else {
      return;
    }
  }
}

void run_block() {
  clock.block = ++ticks;
  do {
    clock.block_barrier = ++ticks;
    for (const unsigned warp : in_order(blockDim.x / kWarp)) run_warp(warp);
    for (unsigned thread = kWarp; thread < blockDim.x; thread += kWarp) {
      require_together(fibres[0], fibres[thread]);
    }
  } while (fibres->waits == Waits::kForBlock);
}

}  // namespace

void fail(const std::string& message) {
  std::fprintf(stderr, "shim: %s (block %u, thread %u)\n", message.c_str(), blockIdx.x,
               threadIdx.x);
  std::_Exit(1);
}

uint64_t exchange(unsigned mask, uint64_t value, int distance, Site site) {
  if (mask != ~0u || distance < 1 || distance >= int{kWarp}) fail("a shuffle leaves the warp");
  fibres[threadIdx.x].value = value;
  return wait(Waits::kForShuffle, site).value;
}

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& thread) {
  if (threads % kWarp != 0) fail("the block ends in a part of a warp");
  gridDim.x = blocks;
  blockDim.x = threads;
  body = &thread;
  clock.launch = ++ticks;
  for (const unsigned block : in_order(blocks)) {
    blockIdx.x = block;
    reset_shared_memory(shared_bytes);
    run_block();
  }
}

}  // namespace shim

void __syncthreads(const char* file, int line) { shim::wait(shim::Waits::kForBlock, {file, line}); }
void __syncwarp(const char* file, int line) { shim::wait(shim::Waits::kForWarp, {file, line}); }
