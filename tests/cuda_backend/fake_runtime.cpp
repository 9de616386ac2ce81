// Stands in for the CUDA runtime, under the very objects that nvcc built for the real module. It
// passes each call on to a function that emulated.py sets. With none set, it is an H100 whose
// calls do nothing, for timing the host.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>

// The call's name, a kernel's name, the numbers and an address.
using Handler = int (*)(const char*, const char*, const int64_t*, void*);

extern "C" {
__attribute__((visibility("default"))) Handler fake_runtime_handler;
}

namespace {

std::map<const void*, const char*>& kernel_names() {
  static std::map<const void*, const char*> names;
  return names;
}

cudaError_t pass(const char* call, const void* kernel, std::initializer_list<int64_t> numbers,
                 void* address = nullptr) {
  if (fake_runtime_handler == nullptr) return cudaSuccess;
  const char* const name = kernel != nullptr ? kernel_names().at(kernel) : "";
  return static_cast<cudaError_t>(fake_runtime_handler(call, name, numbers.begin(), address));
}

}  // namespace

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) return "out of memory";
  if (status == cudaErrorAssert) return "device-side assert triggered";
  return status == cudaErrorNoKernelImageForDevice ? "no kernel image" : "refused by the fake";
}

cudaError_t cudaGetDevice(int* device) {
  *device = 1;
  return pass("get_device", nullptr, {}, device);
}

cudaError_t cudaSetDevice(int device) { return pass("set_device", nullptr, {device}); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrMultiProcessorCount  ? 132
           : attribute == cudaDevAttrMaxThreadsPerBlock ? 1024
                                                        : 227 << 10;
  return pass("get_limit", nullptr, {attribute, device}, value);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel) {
  return pass("load_kernel", kernel, {});
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  return pass("set_attribute", kernel, {attribute, value});
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return pass(
      "launch", kernel,
      {grid.x, block.x, static_cast<int64_t>(shared_bytes), reinterpret_cast<intptr_t>(stream)},
      arguments[0]);
}

// What nvcc's glue calls when the module loads.
void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  kernel_names()[kernel] = name;
}

// For <<<...>>>, which the module does not use.
void __cudaPopCallConfiguration() {}
void __cudaGetKernel() {}
void __cudaLaunchKernel() {}
}
