// Runs a call on the CPU: checks the targets, shares out the rows, and adds up the loss.
#pragma once

#include <optional>
#include <vector>

#include "kernel.h"
#include "parallel.h"

namespace rjm {

// The kernels that this processor can run, fastest first.
std::vector<const Kernel*> supported_kernels();

// Returns the first target that is out of range, if there is one; then nothing was written.
// Call::state may be null if no backward stage will follow.
std::optional<int64_t> run_on_cpu(Call call, const Kernel& kernel, ParallelFor parallel_for);

}  // namespace rjm
