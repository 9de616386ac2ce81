#include "driver.h"

#include <limits>

namespace rjm {
namespace {

struct LossKernels {
  const Kernel* beside;
  double (*binary)(const BinaryCall&, const Range&);
  double (*distillation)(const DistillationCall&, const Range&);
  size_t (*distillation_scratch_bytes)(const DistillationCall&, const Range&);
};

template <InstructionSet Set>
constexpr LossKernels kernels_of(const Kernel& beside) {
  return {&beside, binary_loss<Set>, distillation_loss<Set>, distillation_scratch_bytes<Set>};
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

}  // namespace rjm
