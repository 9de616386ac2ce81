// All that the kernels and their launches take from CUDA. Any other compiler than nvcc gets the
// same names from the host shim in tests/cuda_backend, which checks every load and store.
#pragma once

#ifdef __CUDACC__

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#define RJM_DEVICE __device__ __forceinline__
#define RJM_UNROLL _Pragma("unroll")
#define RJM_NO_UNROLL _Pragma("unroll 1")

namespace rjm {

// No read-only or restrict loads: the gradient may overwrite the logits.
template <class T>
RJM_DEVICE T load(const T* from) {
  return *from;
}

template <class T>
RJM_DEVICE void store(T* to, const T& value) {
  *to = value;
}

// exp2f without its three instructions for subnormal results, which the CPU kernel drops too.
RJM_DEVICE float flushing_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// CUDA 12.0's cudaLaunchKernel takes no function pointer.
template <class Kernel>
const void* entry_of(Kernel* kernel) {
  return reinterpret_cast<const void*>(kernel);
}

RJM_DEVICE char* shared_memory() {
  extern __shared__ uint4 rjm_shared_packs[];
  return reinterpret_cast<char*>(rjm_shared_packs);
}

}  // namespace rjm

#else
#include <cuda_shim.h>
#endif
