// Runs calls on one GPU. This header needs no CUDA header.
#pragma once

#include <stdexcept>

#include "plan.h"

namespace rjm {

struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// 1000 * major + 10 * minor. The driver's is 0 if there is none.
int driver_version();
int runtime_version();

// The constructor and `run` leave this device current in the calling thread.
class Device {
 public:
  Device(int index, const TuningValues& tuning);

  Plan plan(const Call& call) const;
  // Neither waits nor allocates, so a CUDA graph can capture it.
  void run(const Call& call, uintptr_t stream) const;

 private:
  int index_;
  Tuning tuning_;
  Limits limits_;
};

}  // namespace rjm
