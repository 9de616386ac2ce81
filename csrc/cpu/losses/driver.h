// Runs a call of the binary loss, of distillation or of the sampled gradient, on the instruction
// set of `kernel`.
#pragma once

#include <optional>

#include "../parallel.h"
#include "calls.h"
#include "sampling.h"

namespace rjm {

// These have no targets, so none is ever out of range.
std::nullopt_t run_on_cpu(BinaryCall call, const Kernel& kernel, ParallelFor parallel_for);
std::nullopt_t run_on_cpu(DistillationCall call, const Kernel& kernel, ParallelFor parallel_for);
std::nullopt_t run_on_cpu(SamplingCall call, const Kernel& kernel, ParallelFor parallel_for);
// It needs at least one class, feature and slot.
std::nullopt_t run_on_cpu(SparseProductCall call, const Kernel& kernel, ParallelFor parallel_for);

}  // namespace rjm
