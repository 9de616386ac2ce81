#include <string>

#include "driver.h"
#include "kernels.h"

namespace rjm {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  const std::string message = std::string(what) + " failed: " + cudaGetErrorString(status);
  // The last three mean that there is only PTX for this device, which the driver cannot compile.
  for (const cudaError_t cause : {cudaErrorNoKernelImageForDevice, cudaErrorInvalidDeviceFunction,
                                  cudaErrorUnsupportedPtxVersion, cudaErrorJitCompilerNotFound,
                                  cudaErrorJitCompilationDisabled}) {
    if (status == cause) throw NoKernelImageError(message);
  }
  throw CudaError(message);
}

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

int runtime_version() { return CUDART_VERSION; }

Device::Device(int index, const TuningValues& tuning)
    : index_(index), tuning_(checked_tuning(tuning)) {
  const auto limit = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, index), "reading the device's limits");
    return value;
  };
  limits_ = {limit(cudaDevAttrMultiProcessorCount), limit(cudaDevAttrMaxThreadsPerBlock),
             limit(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  select();
  Kernels<DType::kFloat32>::probe();
}

// As torch does: setting a device that is current would replace the caller's context, such as a
// green one, with the primary. A thread that has no context yet gets one with its first launch.
void Device::select() const {
  int current = -1;
  check(cudaGetDevice(&current), "finding the current device");
  if (current != index_) check(cudaSetDevice(index_), "selecting the device");
}

LaunchConfig Device::config(const Call& call) const {
  return choose_launch_config(with_inner_rows(call), tuning_, limits_);
}

size_t Device::run(const Call& call, size_t workspace_bytes, uintptr_t stream) const {
  // In the order of DType.
  constexpr std::array kLaunchers = {
      Kernels<DType::kFloat32>::launch, Kernels<DType::kFloat64>::launch,
      Kernels<DType::kFloat16>::launch, Kernels<DType::kBFloat16>::launch};
  const LaunchConfig chosen = config(call);
  if (chosen.workspace_bytes <= workspace_bytes) {
    select();
    kLaunchers.at(static_cast<size_t>(call.dtype))(with_inner_rows(call), chosen, limits_,
                                                   reinterpret_cast<cudaStream_t>(stream));
  }
  return chosen.workspace_bytes;
}

}  // namespace rjm
