// The extension module rjm_fast._cpu_kernels.
#include <pybind11/stl.h>

#include "../common/binding.h"
#include "driver.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace py = pybind11;

namespace {

// Only a hint, so failure does not matter.
void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t huge = 2 << 20;
  const uintptr_t begin = (address + huge - 1) / huge * huge, end = (address + bytes) / huge * huge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

const std::vector<const rjm::Kernel*>& kernels() {
  static const auto supported = rjm::supported_kernels();
  return supported;
}

std::optional<int64_t> run(const rjm::Call& call, size_t variant, uintptr_t parallel_for) {
  const rjm::Kernel& kernel = *kernels().at(variant);
  const py::gil_scoped_release unlocked;
  return rjm::run_on_cpu(call, kernel, reinterpret_cast<rjm::ParallelFor>(parallel_for));
}

// Runs a recorded single step at other addresses, and drops its state.
bool replay(const py::bytes& record, size_t variant, uintptr_t parallel_for, uintptr_t logits,
            uintptr_t targets, uintptr_t weight, uintptr_t loss, uintptr_t grad) {
  rjm::Call call = rjm::unpack_call(record);
  const auto reals = static_cast<size_t>(rjm::inverse_divisor_index(call) + 1);
  const std::unique_ptr<std::byte[]> state(new std::byte[reals * sizeof(double)]);
  call.logits = reinterpret_cast<const void*>(logits);
  call.targets = reinterpret_cast<const int64_t*>(targets);
  call.weight = reinterpret_cast<const void*>(weight);
  call.loss = reinterpret_cast<void*>(loss);
  call.grad = reinterpret_cast<void*>(grad);
  call.state = state.get();
  return !run(call, variant, parallel_for).has_value();
}

}  // namespace

PYBIND11_MODULE(_cpu_kernels, module) {
  rjm::publish_call_layout(module);
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("instruction_sets", [] {
    py::list names;
    for (const rjm::Kernel* kernel : kernels()) names.append(kernel->name);
    return names;
  });
  module.def("run", [](const py::bytes& record, size_t variant, uintptr_t parallel_for) {
    return run(rjm::unpack_call(record), variant, parallel_for);
  });
  module.def("replay", replay);
}
