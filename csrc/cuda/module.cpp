// The extension module rjm_fast._cuda_kernels. Importing it does not touch the driver.
#include <pybind11/stl.h>

#include "../common/binding.h"
#include "driver.h"

namespace py = pybind11;

PYBIND11_MODULE(_cuda_kernels, module) {
  rjm::publish_call_layout(module);
  const auto& cuda_error =
      py::register_local_exception<rjm::CudaError>(module, "CudaError", PyExc_RuntimeError);
  py::register_local_exception<rjm::NoKernelImageError>(module, "NoKernelImageError", cuda_error);
  module.attr("architectures") = RJM_ARCHITECTURES;
  module.attr("runtime_version") = rjm::runtime_version();
  module.def("driver_version", rjm::driver_version);
  module.def("check_tuning", [](const rjm::TuningValues& values) { rjm::checked_tuning(values); });
  using Config = rjm::LaunchConfig;
  py::class_<Config>(module, "LaunchConfig", py::module_local())
      .def_property_readonly(
          "tiles",
          [](const Config& config) { return config.mapping == rjm::RowMapping::kRowTiles; })
      .def_readonly("class_major", &Config::class_major)
      .def_readonly("blocks", &Config::blocks)
      .def_readonly("threads", &Config::threads)
      .def_readonly("shared_bytes", &Config::shared_bytes)
      .def_readonly("team", &Config::team)
      .def_readonly("row_groups", &Config::row_groups)
      .def_readonly("splits", &Config::splits)
      .def_readonly("split_classes", &Config::split_classes)
      .def_readonly("held", &Config::held)
      .def_readonly("workspace_bytes", &Config::workspace_bytes);
  py::class_<rjm::Device>(module, "Device", py::module_local())
      .def(py::init<int, const rjm::TuningValues&>())
      .def("config",
           [](const rjm::Device& device, const py::bytes& record) {
             return device.config(rjm::unpack_call(record));
           })
      .def("run", [](const rjm::Device& device, const py::bytes& record, uintptr_t workspace,
                     size_t workspace_bytes, uintptr_t stream) {
        rjm::Call call = rjm::unpack_call(record);
        call.workspace = reinterpret_cast<void*>(workspace);
        const py::gil_scoped_release unlocked;  // a launch waits if the queue is full
        return device.run(call, workspace_bytes, stream);
      });
}
