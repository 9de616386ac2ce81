// All that the kernels take from CUDA beyond its language.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#define RJM_DEVICE __device__ __forceinline__
#define RJM_UNROLL _Pragma("unroll")
#define RJM_NO_UNROLL _Pragma("unroll 1")

namespace rjm {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__;
#else
constexpr int kArchitecture = 0;
#endif

// No read-only or restrict loads: the gradient may overwrite the logits.
template <class T>
RJM_DEVICE T load(const T* from) {
  return *from;
}

template <class T>
RJM_DEVICE void store(T* to, const T& value) {
  *to = value;
}

// For a result that this kernel does not read again, and that must not push its inputs out of L2.
RJM_DEVICE void store_streaming(uint4* to, uint4 value) { __stcs(to, value); }

// Adds 1 and returns the count before. Whoever counts later sees what this thread has stored.
RJM_DEVICE unsigned count_off(unsigned* counter) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(before)
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
  return before;
}

// exp2f without its three instructions for subnormal results, which the CPU kernel drops too.
RJM_DEVICE float flushing_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

RJM_DEVICE float approximate_inverse(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

RJM_DEVICE char* shared_memory() {
  extern __shared__ uint4 rjm_shared_packs[];
  return reinterpret_cast<char*>(rjm_shared_packs);
}

}  // namespace rjm
