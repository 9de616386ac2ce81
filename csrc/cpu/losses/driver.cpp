#include "driver.h"

#include <limits>

#include "sampling_sort.h"

namespace rjm {
namespace {

struct LossKernels {
  const Kernel* beside;
  double (*binary)(const BinaryCall&, const Range&);
  double (*distillation)(const DistillationCall&, const Range&);
  size_t (*distillation_scratch_bytes)(const DistillationCall&, const Range&);
  void (*sample_rows)(const SamplingCall&, const Range&);
  void (*multiply_by_row)(const SparseProductCall&, SlotsLeft*, const Range&);
  void (*multiply_by_class)(const SparseProductCall&, const SamplesByClass&, const Range&);
};

template <InstructionSet Set>
constexpr LossKernels kernels_of(const Kernel& beside) {
  return {&beside,
          binary_loss<Set>,
          distillation_loss<Set>,
          distillation_scratch_bytes<Set>,
          sample_rows<Set>,
          multiply_by_row<Set>,
          multiply_by_class<Set>};
}

constexpr LossKernels kBuilt[] = {
#ifdef RJM_WITH_AVX512
    kernels_of<InstructionSet::kAvx512>(kAvx512Kernel),
#endif
#ifdef RJM_WITH_AVX2
    kernels_of<InstructionSet::kAvx2>(kAvx2Kernel),
#endif
#ifdef RJM_WITH_NEON
    kernels_of<InstructionSet::kNeon>(kNeonKernel),
#endif
#ifdef RJM_WITH_BASELINE
    kernels_of<InstructionSet::kBaseline>(kBaselineKernel),
#endif
};

const LossKernels& kernels_beside(const Kernel& kernel) {
  return *std::find_if(std::begin(kBuilt), std::end(kBuilt),
                       [&](const LossKernels& built) { return built.beside == &kernel; });
}

void write_reduced_loss(void* loss, DType dtype, double total, double divisor) {
  if (loss == nullptr) return;
  const double value = divisor == 0 ? std::numeric_limits<double>::quiet_NaN() : total / divisor;
  if (dtype == DType::kFloat64) {
    *static_cast<double*>(loss) = value;
  } else {
    *static_cast<float*>(loss) = static_cast<float>(value);
  }
}

// A thread takes as many rows through the weight together as have sums of this size.
constexpr int64_t kRowSumsBytes = 2 << 20;

// Writing a row of the weight's gradient takes about as long as adding this many samples to it.
constexpr int64_t kSamplesPerWrite = 4;

template <class Real>
void multiply_rows(const SparseProductCall& call, const LossKernels& kernels,
                   ParallelFor parallel_for) {
  const int64_t row_bytes = call.features * int64_t{sizeof(Real)};
  const int64_t least = kLogitsPerTask / (call.slots * call.features) + 1;
  parallel_each(parallel_for, call.rows, least, [&](int64_t begin, int64_t end) {
    const int64_t group = std::min(kRowSumsBytes / row_bytes + 1, end - begin);
    const Scratch sums = new_scratch(static_cast<size_t>(group * row_bytes));
    std::vector<SlotsLeft> left(static_cast<size_t>(group));
    for (; begin < end; begin += group) {
      kernels.multiply_by_row(call, left.data(),
                              {begin, std::min(begin + group, end), false, sums.get()});
    }
  });
}

template <class Real>
void multiply_classes(const SparseProductCall& call, const LossKernels& kernels,
                      ParallelFor parallel_for) {
  const SortedSamples<Real> sorted(call, parallel_for);
  const SamplesByClass samples = sorted.view();
  const int64_t bytes = call.classes * call.features * element_bytes(call.out_dtype);
  const bool streams = !call.accumulates && bytes >= kStreamFromBytes;
  // Frequent classes lie together, so the threads share out the work, and not the classes.
  const auto work_before = [&](const int64_t& start) {
    return start + kSamplesPerWrite * (&start - samples.starts);
  };
  const auto class_at = [&](int64_t work) {
    const auto is_before = [&](const int64_t& start) { return work_before(start) < work; };
    return std::partition_point(samples.starts, samples.starts + call.classes, is_before) -
           samples.starts;
  };
  const int64_t work = work_before(samples.starts[call.classes]);
  parallel_each(parallel_for, work, kLogitsPerTask / call.features + 1,
                [&](int64_t begin, int64_t end) {
                  kernels.multiply_by_class(call, samples,
                                            {class_at(begin), class_at(end), streams, nullptr});
                });
}

template <class Real>
void multiply(const SparseProductCall& call, const LossKernels& kernels, ParallelFor parallel_for) {
  (call.transposed ? multiply_classes<Real> : multiply_rows<Real>)(call, kernels, parallel_for);
}

}  // namespace

std::nullopt_t run_on_cpu(BinaryCall call, const Kernel& kernel, ParallelFor parallel_for) {
  const auto binary = kernels_beside(kernel).binary;
  const auto dtype = static_cast<DType>(call.layout[0]);
  const bool streams = call.count * element_bytes(dtype) >= kStreamFromBytes;
  // Whole tasks, so that each starts on a cache line.
  const int64_t tasks = (call.count + kLogitsPerTask - 1) / kLogitsPerTask;
  const double total = parallel_sum(parallel_for, tasks, 1, [&](int64_t begin, int64_t end) {
    const int64_t last = std::min(end * kLogitsPerTask, call.count);
    return binary(call, {begin * kLogitsPerTask, last, streams, nullptr});
  });
  write_reduced_loss(call.reduced_loss, dtype, total, call.divisor);
  return std::nullopt;
}

std::nullopt_t run_on_cpu(DistillationCall call, const Kernel& kernel, ParallelFor parallel_for) {
  const LossKernels& kernels = kernels_beside(kernel);
  const int64_t rows = call.outer * call.inner;
  if (call.inner == 1) {  // the kernel looks for adjacent rows along the inner dimension
    std::swap(call.outer, call.inner);
    for (Strides* each : {&call.strides, &call.teacher_strides, &call.grad_strides}) {
      each->inner = each->outer;
    }
  }
  const bool streams = call.grad != call.logits &&
                       rows * call.classes * element_bytes(call.dtype) >= kStreamFromBytes;
  // The mathematics takes four times as long as a softmax's. Rows in lanes go in whole bands.
  const int64_t least = kLogitsPerTask / 4 / call.classes;
  const bool rows_adjacent = call.strides.inner == 1 && call.inner >= 32;
  const int64_t rows_per_task =
      std::max<int64_t>(least >= 32 ? least - least % 32 : least, rows_adjacent ? 32 : 1);
  const double total =
      parallel_sum(parallel_for, rows, rows_per_task, [&](int64_t begin, int64_t end) {
        Range range{begin, end, streams, nullptr};
        const Scratch scratch = new_scratch(kernels.distillation_scratch_bytes(call, range));
        range.scratch = scratch.get();
        return kernels.distillation(call, range);
      });
  write_reduced_loss(call.reduced_loss, call.dtype, total, call.divisor);
  return std::nullopt;
}

std::nullopt_t run_on_cpu(SamplingCall call, const Kernel& kernel, ParallelFor parallel_for) {
  const size_t blocks = static_cast<size_t>(call.classes / kSamplingBlock + 1);
  const int64_t least = kLogitsPerTask / (call.classes + call.slots) + 1;
  parallel_each(parallel_for, call.rows, least, [&](int64_t begin, int64_t end) {
    const Scratch block_ends = new_scratch(blocks * sizeof(double));
    kernels_beside(kernel).sample_rows(call, {begin, end, false, block_ends.get()});
  });
  return std::nullopt;
}

std::nullopt_t run_on_cpu(SparseProductCall call, const Kernel& kernel, ParallelFor parallel_for) {
  const auto run = call.factor_dtype == DType::kFloat64 ? multiply<double> : multiply<float>;
  run(call, kernels_beside(kernel), parallel_for);
  return std::nullopt;
}

}  // namespace rjm
