// Stands in for NVIDIA's driver library under Triton's launcher, for two GPUs. It runs no kernel.
// It refuses what the real one would, and keeps the last launch for the test to read.

#include <stdint.h>
#include <string.h>

#include "cuda.h"

enum { kDevices = 2, kMostModules = 256, kMostArguments = 128, kSharedBytes = 48 * 1024 };

// Set by the test. A stream is its device's number plus a multiple of kDevices; 0 is the default.
unsigned spilled_bytes, capturing;
CUresult injected_error;                                  // what loads and launches return
unsigned argument_count, argument_sizes[kMostArguments];  // from the kernel's PTX

// Read by the test.
unsigned launches, modules, unloads, grid[3], block[3];
uintptr_t stream;
uint64_t arguments[kMostArguments];

// A context is a device's entry here. A thread starts with none.
static char contexts[kDevices];
static _Thread_local char* current;
// A module and its one function are an entry here: its context, or null once it is unloaded.
static char* context_of[kMostModules];

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_INVALID_VALUE                ? "invalid argument"
          : error == CUDA_ERROR_OUT_OF_MEMORY              ? "out of memory"
          : error == CUDA_ERROR_INVALID_CONTEXT            ? "invalid device context"
          : error == CUDA_ERROR_INVALID_HANDLE             ? "invalid resource handle"
          : error == CUDA_ERROR_ASSERT                     ? "device-side assert triggered"
          : error == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ? "stream is capturing"
                                                           : "unknown error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  *value = kSharedBytes;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = (CUcontext)&contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)current;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = (char*)context;
  return CUDA_SUCCESS;
}

// cudaGetDevice and cudaSetDevice, as torch uses them.
int get_device(void) { return current ? current - contexts : 0; }
void set_device(int device) { current = &contexts[device]; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (injected_error) return injected_error;
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (modules == kMostModules) return CUDA_ERROR_OUT_OF_MEMORY;
  context_of[modules] = current;
  *module = (CUmodule)&context_of[modules++];
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ++unloads;
  if (capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;  // it waits for the device
  *(char**)module = NULL;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)module;
  return *(char**)module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction function) {
  *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  if (name == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) *value = spilled_bytes;
  return *(char**)function ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** given, void** extra) {
  if (injected_error) return injected_error;
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  stream = (uintptr_t)config->hStream;
  if (!f || *(char**)f != current) return CUDA_ERROR_INVALID_HANDLE;  // unloaded, or elsewhere
  if (stream && stream % kDevices != get_device()) return CUDA_ERROR_INVALID_HANDLE;
  if (!stream && capturing) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  grid[0] = config->gridDimX, grid[1] = config->gridDimY, grid[2] = config->gridDimZ;
  block[0] = config->blockDimX, block[1] = config->blockDimY, block[2] = config->blockDimZ;
  const unsigned threads = block[0] * block[1] * block[2];
  if (!grid[0] || grid[0] > INT32_MAX || !threads || threads > 1024 ||
      config->sharedMemBytes > kSharedBytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  ++launches;
  for (unsigned i = 0; i < argument_count; ++i) {
    arguments[i] = 0;
    memcpy(&arguments[i], given[i], argument_sizes[i]);
  }
  return CUDA_SUCCESS;
}
