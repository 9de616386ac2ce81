// Exponentials and logarithms of one real, as row_math.h asks for them.
#pragma once

#include "../common/row_math.h"
#include "platform.h"

namespace rjm {
namespace {

template <>
struct Math<float> {
  using Real = float;
  static RJM_INLINE float splat(float value) { return value; }
  static RJM_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
  static RJM_INLINE float abs(float x) { return ::fabsf(x); }
  static RJM_INLINE float max(float a, float b) { return ::fmaxf(a, b); }
  static RJM_INLINE float copysign(float size, float sign) { return ::copysignf(size, sign); }
  static RJM_INLINE float log1p(float x) { return ::log1pf(x); }

  static RJM_INLINE float exp2(float x) {
#ifndef __CUDA_ARCH__
    return ::exp2f(x);  // nvcc's host pass, which never calls it
#else
    return flushing_exp2(x);
#endif
  }

  static RJM_INLINE ExpPair<float> exp2_pair(float x) {
    // A Chebyshev fit of (2^x - 1) / x on [-1, 0], where subtracting 1 would lose digits.
    float ratio = 0.000114919952f;
    ratio = fma(ratio, x, 0.00129163684f);
    ratio = fma(ratio, x, 0.00959703512f);
    ratio = fma(ratio, x, 0.0554992296f);
    ratio = fma(ratio, x, 0.24022609f);
    ratio = fma(ratio, x, 0.693147182f);
    const float exp = exp2(x);
    return {exp, x > -1.0f ? ratio * x : exp - 1.0f};
  }
};

#ifdef __CUDA_ARCH__
// Here the exponential is one instruction and its expm1 is not, so a series serves near zero.
template <>
RJM_INLINE Level<float> capped_level(float logit, const LossConstants<float>& s) {
  const float x = logit * -s.cap_decay_log2, square = x * x;
  // A minimax fit of tanh(x ln(2) / 2) / x up to kSeriesEnd. It takes -inf to -inf.
  constexpr float kSeriesEnd = 1.6f;
  float series = 1.18123371e-06f;
  series = ::fmaf(series, square, -3.16151967e-05f);
  series = ::fmaf(series, square, 0.000666027123f);
  series = ::fmaf(series, square, -0.0138758618f);
  series = ::fmaf(series, square, 0.346573591f);

  const float decay = flushing_exp2(-::fabsf(x)), mean = ::fmaf(decay, 0.5f, 0.5f);
  const float rough = approximate_inverse(mean);
  const float inverse = ::fmaf(::fmaf(-mean, rough, 1.0f), rough, rough);  // Newton's method
  const float to_one = decay * inverse;
  const bool by_series = (::fabsf(x) < kSeriesEnd) | (logit == minus_infinity<float>());
  return {by_series ? series * x : ::copysignf(1.0f - to_one, x), to_one * inverse};
}
#endif

template <>
struct Math<double> {
  using Real = double;
  static RJM_INLINE double splat(double value) { return value; }
  static RJM_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }
  static RJM_INLINE double abs(double x) { return ::fabs(x); }
  static RJM_INLINE double max(double a, double b) { return ::fmax(a, b); }
  static RJM_INLINE double copysign(double size, double sign) { return ::copysign(size, sign); }
  static RJM_INLINE double log1p(double x) { return ::log1p(x); }
  static RJM_INLINE double exp2(double x) { return ::exp2(x); }
  static RJM_INLINE ExpPair<double> exp2_pair(double x) {
    return {exp2(x), ::expm1(x * (1 / kLog2E))};
  }
};

}  // namespace
}  // namespace rjm
