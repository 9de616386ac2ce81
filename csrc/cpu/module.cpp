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

}  // namespace

PYBIND11_MODULE(_cpu_kernels, module) {
  static const std::vector<const rjm::Kernel*> kernels = rjm::supported_kernels();
  rjm::publish_call_layout(module);
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("instruction_sets", [] {
    py::list names;
    for (const rjm::Kernel* kernel : kernels) names.append(kernel->name);
    return names;
  });
  module.def("run", [](const py::bytes& record, size_t variant, uintptr_t parallel_for) {
    const rjm::Call call = rjm::unpack_call(record);
    const rjm::Kernel& kernel = *kernels.at(variant);
    const py::gil_scoped_release unlocked;
    return rjm::run_on_cpu(call, kernel, reinterpret_cast<rjm::ParallelFor>(parallel_for));
  });
}
