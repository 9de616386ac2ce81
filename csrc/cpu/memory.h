// What rjm_fast/_backends/cpu_memory.py cannot do in Python.
#pragma once

#include <pybind11/pybind11.h>
#include <sys/mman.h>

namespace rjm {

// Advises the huge pages that lie wholly in a block. It is only a hint, so failure does not matter.
inline void advise(uintptr_t address, size_t bytes, int advice) {
  constexpr uintptr_t huge = 2 << 20;
  const uintptr_t begin = (address + huge - 1) / huge * huge, end = (address + bytes) / huge * huge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

inline void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  advise(address, bytes, MADV_HUGEPAGE);
#endif
}

// The system may take these pages until they are next written.
inline void advise_free(uintptr_t address, size_t bytes) { advise(address, bytes, MADV_FREE); }

// From the callback of a weak reference to the object with this id, returns function(object). The
// object is still whole then, and is revived for the call as CPython revives one for __del__. So
// `function` must keep no reference, as a Python frame could. For an object that the cycle
// collector found it returns None, since other garbage may still use that.
inline pybind11::object call_on_dying(pybind11::handle function, uintptr_t id) {
  PyObject* const object = reinterpret_cast<PyObject*>(id);
  if (Py_REFCNT(object) != 0) return pybind11::none();
  Py_SET_REFCNT(object, 1);
  PyObject* const result = PyObject_CallOneArg(function.ptr(), object);
  Py_SET_REFCNT(object, 0);
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

inline void publish_memory_functions(pybind11::module_& module) {
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("advise_free", advise_free);
  module.def("call_on_dying", call_on_dying);
}

}  // namespace rjm
