// Runs calls on one GPU. This header needs no CUDA header.
#pragma once

#include <stdexcept>

#include "launch_config.h"

namespace rjm {

struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The module has no code that the device can run.
struct NoKernelImageError : CudaError {
  using CudaError::CudaError;
};

// 1000 * major + 10 * minor. The driver's is 0 if there is none.
int driver_version();
int runtime_version();

// The constructor and `run` leave this device current in the calling thread.
class Device {
 public:
  Device(int index, const TuningValues& tuning);

  LaunchConfig config(const Call& call) const;
  // Returns the bytes of workspace that the call needs, and launches it only if it has as many.
  // It neither waits nor allocates, so a CUDA graph can capture it.
  size_t run(const Call& call, size_t workspace_bytes, uintptr_t stream) const;

 private:
  void select() const;

  int index_;
  LaunchTuning tuning_;
  DeviceLimits limits_;
};

}  // namespace rjm
