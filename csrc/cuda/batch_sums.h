// The two sums over rows: the divisor of a mean, and the loss. Each block leaves one double in the
// workspace and a later launch adds those in a fixed order, so there are no atomics.
#pragma once

#include "job.h"
#include "team.h"

namespace rjm {
namespace {

constexpr int kBatchThreads = 256;

struct BatchSum {
  double value;

  RJM_DEVICE void merge_lane(int distance) { value += from_lane(value, distance); }
};

// At most once in a launch.
RJM_DEVICE double sum_over_block(double value) {
  BatchSum sum{value};
  Team{static_cast<int>(blockDim.x)}.merge<BatchSlot>(sum);
  return sum.value;
}

RJM_DEVICE void store_block_part(double* parts, double value) {
  const double part = sum_over_block(value);
  if (threadIdx.x == 0) store(parts + blockIdx.x, part);
}

// For blocks [0, divisor_parts). A target out of range counts with weight 1.
template <class Real>
RJM_DEVICE void count_targets(const Job<Real>& job) {
  constexpr int kInFlight = 4;
  const Call& call = job.call;
  const Real* const weights = static_cast<const Real*>(call.weight);
  const int64_t rows = row_count(call), step = int64_t{job.plan.divisor_parts} * blockDim.x;
  double sum = 0;
  RJM_NO_UNROLL
  for (int64_t row = blockIdx.x * blockDim.x + threadIdx.x; row < rows; row += kInFlight * step) {
    int64_t targets[kInFlight];
    RJM_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      targets[k] = row + k * step < rows ? load(call.targets + row + k * step) : call.ignore_index;
    }
    RJM_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (targets[k] == call.ignore_index) continue;
      const int pivot = pivot_among_these_classes(call, targets[k]);
      sum += weights != nullptr && pivot >= 0 ? load(weights + pivot) : Real(1);
    }
  }
  store_block_part(job.divisor_parts(), sum);
}

// For whole warps, each of which works it out for itself.
template <class Real>
RJM_DEVICE double divisor_of(const Job<Real>& job) {
  const Call& call = job.call;
  if (!call.divide_by_counted_weight) {
    return call.divisor_at ? load(static_cast<const Real*>(call.divisor_at)) : call.divisor;
  }
  if (call.targets == nullptr) return static_cast<double>(row_count(call));
  BatchSum sum{0};
  RJM_NO_UNROLL
  for (int part = threadIdx.x % kWarp; part < job.plan.divisor_parts; part += kWarp) {
    sum.value += load(job.divisor_parts() + part);
  }
  merge_lanes(sum, kWarp);
  return sum.value;
}

template <class Real>
__global__ void __launch_bounds__(kBatchThreads)
    count_kernel(const __grid_constant__ Job<Real> job) {
  count_targets(job);
}

// One block.
template <class Real>
__global__ void __launch_bounds__(kBatchThreads)
    loss_kernel(const __grid_constant__ Job<Real> job) {
  double sum = 0;
  for (int part = threadIdx.x; part < job.plan.loss_parts; part += blockDim.x) {
    sum += load(job.loss_parts() + part);
  }
  const double divisor = divisor_of(job), total = sum_over_block(sum);
  if (threadIdx.x == 0) {
    store(static_cast<Real*>(job.call.loss),
          divisor == 0 ? not_a_number<Real>() : static_cast<Real>(total / divisor));
  }
}

}  // namespace
}  // namespace rjm
