// Copies between tensors of any dtype and stride and adjacent reals in cache. With that apart, the
// mathematics is compiled once for float and once for double.
#pragma once

#include <type_traits>

#include "../vec_math.h"
#include "calls.h"

namespace rjm {
namespace {

// Calls action(a pointer to these elements).
template <class Action>
RJM_INLINE void with_source(const void* data, DType dtype, Action action) {
  if (dtype == DType::kFloat32) return action(static_cast<const float*>(data));
  if (dtype == DType::kFloat64) return action(static_cast<const double*>(data));
  if (dtype == DType::kFloat16) return action(static_cast<const Half*>(data));
  if (dtype == DType::kBFloat16) return action(static_cast<const BFloat16*>(data));
  action(static_cast<const uint8_t*>(data));
}

// The same for a result, whose arithmetic is always in Real.
template <class Real, class Action>
RJM_INLINE void with_destination(void* data, DType dtype, Action action) {
  with_element<Real>(
      dtype, [&](auto element) RJM_LAMBDA { action(static_cast<decltype(element)*>(data)); });
}

template <class Real, class T>
RJM_INLINE Real read_one(const T* from) {
  if constexpr (sizeof(T) == 2) {
    return load_one(from);
  } else {
    return static_cast<Real>(*from);
  }
}

// It may write up to a vector beyond `count`.
template <class Real, class T>
RJM_INLINE void read_run(const T* from, int64_t stride, int count, Real* to) {
  constexpr int lanes = kLanes<Real>;
  int done = 0;
  if (stride == 0) {
    const Vec<Real> repeated = Math<Vec<Real>>::splat(read_one<Real>(from));
    for (; done < count; done += lanes) store(to + done, repeated);
  } else if (stride == 1) {
    if constexpr (std::is_same_v<T, Real> || (sizeof(T) == 2 && sizeof(Real) == sizeof(float))) {
      for (; done + lanes <= count; done += lanes) store(to + done, load(from + done));
      if (done < count && count >= lanes) {
        return store(to + count - lanes, load(from + count - lanes));
      }
    } else if constexpr (sizeof(T) != 2) {
      for (; done < count; ++done) to[done] = static_cast<Real>(from[done]);
    }
  }
#pragma GCC unroll 1
  for (; done < count; ++done) to[done] = read_one<Real>(from + done * stride);
}

// It may read up to a vector beyond `count`. Only a run that starts on a cache line is streamed.
template <class T>
RJM_INLINE void write_run(const RealOf<T>* from, int count, T* to, int64_t stride, bool streams) {
  constexpr int lanes = kLanes<RealOf<T>>, line = kLineBytes / sizeof(T);
  int done = 0;
  if (stride == 1) {
    if (streams && reinterpret_cast<uintptr_t>(to) % kLineBytes == 0) {
      for (const int end = count - count % line; done < end; done += lanes) {
        stream_bytes(to + done, Element<T>::pack(load(from + done)));
      }
    }
    for (; done + lanes <= count; done += lanes) store(to + done, load(from + done));
  }
  for (; done < count; done += lanes) {
    store_some(to + done * stride, load(from + done), lesser(lanes, count - done), stride);
  }
}

// What multiplies a gradient, the same whether grad_output comes as a number or in a tensor.
template <class Real>
RJM_INLINE Real inverse_of(double divisor) {
  return divisor == 0 ? 0 : static_cast<Real>(1 / divisor);
}

}  // namespace
}  // namespace rjm
