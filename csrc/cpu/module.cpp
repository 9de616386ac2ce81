// The extension module rjm_fast._cpu_kernels.
#include <pybind11/stl.h>

#include "../common/binding.h"
#include "driver.h"
#include "losses/driver.h"
#include "memory.h"

namespace py = pybind11;

namespace {

const std::vector<const rjm::Kernel*>& kernels() {
  static const auto supported = rjm::supported_kernels();
  return supported;
}

// A call on fewer logits than this ends sooner than another Python thread could wake.
constexpr int64_t kReleaseGilFromLogits = 1 << 14;

int64_t logit_count(const rjm::BinaryCall& call) { return call.count; }
int64_t logit_count(const rjm::SamplingCall& call) { return call.rows * call.classes; }
int64_t logit_count(const rjm::SparseProductCall& call) { return call.rows * call.classes; }

template <class Call>
int64_t logit_count(const Call& call) {
  return call.outer * call.inner * call.classes;
}

template <class Call>
std::optional<int64_t> run(const Call& call, size_t variant, uintptr_t parallel_for) {
  const rjm::Kernel& kernel = *kernels().at(variant);
  std::optional<py::gil_scoped_release> unlocked;
  if (logit_count(call) >= kReleaseGilFromLogits) unlocked.emplace();
  return rjm::run_on_cpu(call, kernel, reinterpret_cast<rjm::ParallelFor>(parallel_for));
}

// launch(record, variant, parallel_for), for each kind of record.
//
// Returns None, or the first target that is out of range. It is written to Python's own interface,
// since pybind11's dispatch costs as much as a tiny call.
template <class Call>
PyObject* launch(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  Call call;
  if (count != 3 || !PyBytes_Check(arguments[0]) || PyBytes_GET_SIZE(arguments[0]) != sizeof call) {
    return PyErr_Format(PyExc_TypeError,
                        "launch takes a record of %zu bytes, variant and parallel_for",
                        sizeof call);
  }
  std::memcpy(&call, PyBytes_AS_STRING(arguments[0]), sizeof call);
  const uintptr_t variant = PyLong_AsSize_t(arguments[1]);
  const uintptr_t parallel_for = PyLong_AsSize_t(arguments[2]);
  if (PyErr_Occurred()) return nullptr;

  try {
    if (const auto bad_target = run(call, variant, parallel_for)) {
      return PyLong_FromLongLong(*bad_target);
    }
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  Py_RETURN_NONE;
}

template <class Call>
PyMethodDef fast_call(const char* name) {
  const auto function = reinterpret_cast<void (*)()>(launch<Call>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr};
}

PyMethodDef fast_calls[] = {fast_call<rjm::Call>("launch"),
                            fast_call<rjm::BinaryCall>("launch_binary"),
                            fast_call<rjm::DistillationCall>("launch_distillation"),
                            fast_call<rjm::SamplingCall>("launch_sampling"),
                            fast_call<rjm::SparseProductCall>("launch_sparse_product"),
                            {}};

}  // namespace

PYBIND11_MODULE(_cpu_kernels, module) {
  rjm::publish_call_layout(module);
  rjm::publish_memory_pool(module);
  module.def("instruction_sets", [] {
    py::list names;
    for (const rjm::Kernel* kernel : kernels()) names.append(kernel->name);
    return names;
  });
  if (PyModule_AddFunctions(module.ptr(), fast_calls) != 0) throw py::error_already_set();
}
