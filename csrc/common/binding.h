// What the extension modules share. They include no torch header: Python passes a packed Call.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <string_view>

#include "call.h"

namespace rjm {

inline Call unpack_call(const pybind11::bytes& record) {
  const auto bytes = static_cast<std::string_view>(record);
  if (bytes.size() != sizeof(Call)) throw pybind11::value_error("the record has the wrong size");
  Call call;
  std::memcpy(&call, bytes.data(), sizeof call);
  return call;
}

// Lets Python refuse a module that was built from other sources.
inline void publish_call_layout(pybind11::module_& module) {
  module.attr("call_version") = kCallVersion;
  module.attr("call_size") = sizeof(Call);
}

}  // namespace rjm
