// How the drivers share work out among torch's threads. Files that are built for one instruction
// set must not include it: the linker would share its library code with the others.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "kernel.h"

namespace rjm {

// The signature of torch_parallel_for, from torch's stable C interface. It returns 0 on success.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context),
                                void* context);

// Less work than this is not worth waking a thread for.
constexpr int64_t kLogitsPerTask = 1 << 14;
constexpr int64_t kMostTasks = 4096;

// A gradient of this size will not stay in cache. Tests lower it.
#ifndef RJM_STREAM_FROM_BYTES
#define RJM_STREAM_FROM_BYTES (16 << 20)
#endif
constexpr int64_t kStreamFromBytes = RJM_STREAM_FROM_BYTES;

// Adds up body(begin, end) over [0, count). For one thread count, the ranges and the order of the
// sum are always the same.
template <class Body>
double parallel_sum(ParallelFor parallel_for, int64_t count, int64_t least_per_task, Body body) {
  const int64_t size = std::max(least_per_task, (count + kMostTasks - 1) / kMostTasks);
  const int64_t tasks = (count + size - 1) / size;
  if (tasks <= 1) return body(0, count);

  std::vector<double> parts(static_cast<size_t>(tasks));
  std::atomic<bool> out_of_memory{false};
  auto run_tasks = [&](int64_t begin, int64_t end) {
    try {
      parts[static_cast<size_t>(begin)] = body(begin * size, std::min(count, end * size));
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
  const auto call_context = [](int64_t begin, int64_t end, void* context) {
    if (begin < end) (*static_cast<decltype(run_tasks)*>(context))(begin, end);
  };
  if (parallel_for(0, tasks, 1, call_context, &run_tasks) != 0) {
    throw std::runtime_error("torch's thread pool failed");
  }
  if (out_of_memory) throw std::bad_alloc();
  return std::accumulate(parts.begin(), parts.end(), 0.0);
}

// The same for a body without a result.
template <class Body>
void parallel_each(ParallelFor parallel_for, int64_t count, int64_t least_per_task, Body body) {
  parallel_sum(parallel_for, count, least_per_task, [&](int64_t begin, int64_t end) {
    body(begin, end);
    return 0.0;
  });
}

struct ReleaseScratch {
  void operator()(void* memory) const {
    ::operator delete(memory, std::align_val_t{kScratchAlignment});
  }
};
using Scratch = std::unique_ptr<void, ReleaseScratch>;

inline Scratch new_scratch(size_t bytes) {
  return Scratch(bytes > 0 ? ::operator new(bytes, std::align_val_t{kScratchAlignment}) : nullptr);
}

}  // namespace rjm
