// Runs a call of the binary or the distillation loss, on the instruction set of `kernel`.
#pragma once

#include <optional>

#include "../parallel.h"
#include "calls.h"

namespace rjm {

// These losses have no class indices, so none is ever out of range.
std::nullopt_t run_on_cpu(BinaryCall call, const Kernel& kernel, ParallelFor parallel_for);
std::nullopt_t run_on_cpu(DistillationCall call, const Kernel& kernel, ParallelFor parallel_for);

}  // namespace rjm
