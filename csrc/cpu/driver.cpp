#include "driver.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "packing.h"

namespace rjm {
namespace {

constexpr int64_t kTargetsPerTask = 1 << 15, kMostThreads = 1024;

// A shard and the one after it stay in a core's own cache. Tests lower it.
#ifndef RJM_SHARD_CLASSES
#define RJM_SHARD_CLASSES (1 << 14)
#endif
constexpr int64_t kShardClasses = RJM_SHARD_CLASSES, kFewestShards = 4;

// Kernels see the longest evenly spaced runs of rows as the inner dimension.
void merge_row_dimensions(Call& call) {
  Strides* const all[] = {&call.logit_strides, &call.probability_strides, &call.grad_strides};
  for (Strides* strides : all) {
    if (call.inner == 1) strides->inner = strides->outer;
  }
  const auto even = [&](const Strides* s) { return s->outer == call.inner * s->inner; };
  if (std::all_of(std::begin(all), std::end(all), even)) {
    call.inner *= call.outer;
    call.outer = 1;
  }
}

bool out_of_range(const Call& call, int64_t target) {
  return target != call.ignore_index && (target < 0 || target >= call.class_total);
}

template <class Real>
double counted_weight(const Call& call, const Kernel& kernel, int64_t begin, int64_t end,
                      std::atomic<bool>& any_bad) {
  const int64_t counted = kernel.count_targets(call, begin, end);
  if (counted < 0) any_bad = true;
  if (counted < 0 || call.weight == nullptr || !call.divide_by_counted_weight ||
      call.stage == Stage::kSums || call.stage == Stage::kBackward) {
    return static_cast<double>(counted);
  }
  double sum = 0;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t target = call.targets[row];
    if (target != call.ignore_index) sum += static_cast<const Real*>(call.weight)[target];
  }
  return sum;
}

// A gradient too large to stay in cache is written around it, which saves reading its old bytes.
bool streams_gradient(const Call& call) {
  return call.grad != call.logits &&
         row_count(call) * call.classes * element_bytes(call.dtype) >= kStreamFromBytes;
}

double run_task(const Kernel& kernel, const Task& whole) {
  Scratch scratch;
  const auto run = [&](Task task) {
    if (scratch == nullptr) scratch = new_scratch(kernel.scratch_bytes(task.call));
    task.scratch = scratch.get();
    return kernel.run(task);
  };
  return suits_packing(whole.call) ? run_packed(whole, run) : run(whole);
}

double share_out_rows(const Call& call, const Kernel& kernel, ParallelFor parallel_for,
                      double inverse_divisor) {
  // Whole cache lines of rows, where rows are short enough for that to matter.
  const int64_t rows = kLogitsPerTask / call.classes;
  const int64_t fewest =
      interleaves_rows(call.logit_strides) && !suits_packing(call) ? kRowsPerTile : 1;
  const int64_t rows_per_task = rows >= 32 ? rows - rows % 32 : std::max(rows, fewest);
  const bool streams = streams_gradient(call);
  return parallel_sum(
      parallel_for, row_count(call), rows_per_task, [&](int64_t begin, int64_t end) {
        return run_task(kernel, {call, inverse_divisor, streams, begin, end, nullptr, 0});
      });
}

// The same call on a shard of its classes.
Call shard_of(Call call, int64_t shard) {
  const int64_t first = shard * kShardClasses, size = element_bytes(call.dtype);
  const auto advance = [first](auto*& tensor, int64_t class_bytes) {
    if (tensor == nullptr) return;
    tensor = const_cast<char*>(static_cast<const char*>(tensor)) + first * class_bytes;
  };
  advance(call.logits, call.logit_strides.classes * size);
  advance(call.grad, call.grad_strides.classes * size);
  advance(call.probabilities,
          call.probability_strides.classes * element_bytes(call.probability_dtype));
  advance(call.weight, std::max<int64_t>(size, sizeof(float)));
  call.class_start += first;
  // The last shard takes the remainder too.
  call.classes = call.classes - first < 2 * kShardClasses ? call.classes - first : kShardClasses;
  return call;
}

// Split-K. The shards and the order in which they merge depend on the shape alone.
template <class Real>
double share_out_classes(const Call& call, const Kernel& kernel, ParallelFor parallel_for,
                         double inverse_divisor) {
  const int64_t rows = row_count(call), shards = call.classes / kShardClasses;
  const bool streams = streams_gradient(call);
  const int64_t shard_bytes = rows == 1 ? kShardClasses * element_bytes(call.dtype) : 0;
  const auto for_each_shard = [&](auto describe) {
    parallel_sum(parallel_for, shards, 1, [&](int64_t begin, int64_t end) {
      for (int64_t shard = begin; shard < end; ++shard) {
        Call part = shard_of(call, shard);
        describe(part, shard);
        run_task(kernel, {part, inverse_divisor, streams, 0, rows, nullptr, shard_bytes});
      }
      return 0.0;
    });
  };

  double total = 0;
  if (call.stage != Stage::kBackward) {
    const auto count = static_cast<size_t>(shards * rows);
    std::vector<Real> sums(count * kSumsPlanes), moments(call.entropy != nullptr ? count : 0);
    std::vector<int64_t> predictions(call.prediction != nullptr ? count : 0);
    const auto at = [](auto& all, int64_t index) { return all.empty() ? nullptr : &all[index]; };
    for_each_shard([&](Call& part, int64_t shard) {
      part.stage = Stage::kSums;
      part.grad = nullptr;
      part.sums = at(sums, shard * rows * kSumsPlanes);
      part.entropy = at(moments, shard * rows);
      part.prediction = at(predictions, shard * rows);
    });
    total = kernel.merge({call, inverse_divisor, false, 0, rows, nullptr, 0},
                         {shards, kShardClasses, at(sums, 0), at(moments, 0), at(predictions, 0)});
  }
  if (call.grad != nullptr) {
    for_each_shard([](Call& part, int64_t) { part.stage = Stage::kBackward; });
  }
  return total;
}

// The pool tells its size only by how many ranges it cuts work into.
bool has_more_threads_than(ParallelFor parallel_for, int64_t count) {
  const double ranges =
      parallel_sum(parallel_for, count + 1, 1, [](int64_t, int64_t) { return 1.0; });
  return ranges > static_cast<double>(count);
}

// Whether there are too few rows to go round. Interleaved rows go round a tile at a time.
bool suits_split_k(const Call& call, ParallelFor parallel_for) {
  const bool interleaved = interleaves_rows(call.logit_strides);
  const int64_t shares = row_count(call) / (interleaved ? kRowsPerTile : 1);
  return call.classes >= (interleaved ? 2 : kFewestShards) * kShardClasses &&
         shares < kMostThreads && has_more_threads_than(parallel_for, shares);
}

template <class Real>
double run_rows(Call call, const Kernel& kernel, ParallelFor parallel_for, double inverse_divisor) {
  if (!suits_split_k(call, parallel_for)) {
    return share_out_rows(call, kernel, parallel_for, inverse_divisor);
  }
  std::vector<Real> state;
  if (call.state == nullptr) {
    state.resize(static_cast<size_t>(inverse_divisor_index(call)));
    call.state = state.data();
  }
  return share_out_classes<Real>(call, kernel, parallel_for, inverse_divisor);
}

template <class Real>
std::optional<int64_t> run_as(const Call& call, const Kernel& kernel, ParallelFor parallel_for) {
  const int64_t rows = row_count(call);
  Real* const state = static_cast<Real*>(call.state);
  const bool backward = call.stage == Stage::kBackward;
  const bool already_written = backward && guess_was_right<Real>(call);

  double divisor = static_cast<double>(rows);
  if (call.targets != nullptr && !already_written) {
    std::atomic<bool> any_bad{false};
    divisor = parallel_sum(parallel_for, rows, kTargetsPerTask, [&](int64_t begin, int64_t end) {
      return counted_weight<Real>(call, kernel, begin, end, any_bad);
    });
    if (any_bad) {
      return *std::find_if(call.targets, call.targets + rows,
                           [&](int64_t target) { return out_of_range(call, target); });
    }
  }
  if (backward) {
    if (!already_written) {
      run_rows<Real>(call, kernel, parallel_for, state[inverse_divisor_index(call)]);
    }
    return std::nullopt;
  }
  if (!call.divide_by_counted_weight) {
    divisor =
        call.divisor_at != nullptr ? *static_cast<const Real*>(call.divisor_at) : call.divisor;
  }

  const Real inverse = divisor == 0 ? 0 : static_cast<Real>(1 / divisor);
  const double total = run_rows<Real>(call, kernel, parallel_for, inverse);
  if (call.stage == Stage::kSums) return std::nullopt;
  if (state != nullptr) state[inverse_divisor_index(call)] = inverse;
  if (call.reduce) {
    *static_cast<Real*>(call.loss) =
        divisor == 0 ? std::numeric_limits<Real>::quiet_NaN() : static_cast<Real>(total / divisor);
  }
  return std::nullopt;
}

}  // namespace

std::vector<const Kernel*> supported_kernels() {
  std::vector<const Kernel*> kernels;
#ifdef RJM_WITH_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    kernels.push_back(&kAvx512Kernel);
  }
#endif
#ifdef RJM_WITH_AVX2
  // Every processor with these two has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    kernels.push_back(&kAvx2Kernel);
  }
#endif
#ifdef RJM_WITH_NEON
  kernels.push_back(&kNeonKernel);
#endif
#ifdef RJM_WITH_BASELINE
  kernels.push_back(&kBaselineKernel);
#endif
  return kernels;
}

std::optional<int64_t> run_on_cpu(Call call, const Kernel& kernel, ParallelFor parallel_for) {
  merge_row_dimensions(call);
  return call.dtype == DType::kFloat64 ? run_as<double>(call, kernel, parallel_for)
                                       : run_as<float>(call, kernel, parallel_for);
}

}  // namespace rjm
