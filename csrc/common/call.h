// The record that describes one piece of work. rjm_fast/_backends/records.py packs it field for
// field, from the loss, the weighting and the result that rjm_fast/_losses describes.
//
// "Real" is double for float64 logits and float for all others. Strides count elements.
#pragma once

#include <cstdint>

// Unoptimised builds do not inline: with sanitizers, that would take minutes to compile.
#ifdef __OPTIMIZE__
#define RJM_LAMBDA __attribute__((always_inline))
#else
#define RJM_LAMBDA
#endif

#ifdef __CUDACC__
#define RJM_INLINE __host__ __device__ __forceinline__
#else
#define RJM_INLINE inline RJM_LAMBDA
#endif

namespace rjm {

// Raise it when the layout or meaning of Call changes.
constexpr int kCallVersion = 3;

enum class Stage : int64_t { kForward, kBackward, kStep, kSums };
enum class DType : int64_t { kFloat32, kFloat64, kFloat16, kBFloat16 };

struct Strides {
  int64_t outer, classes, inner;
};

struct Call {
  const void* logits;
  const int64_t* targets;     // null with probability targets
  const void* probabilities;  // null with index targets
  const void* weight;
  const void* sample_weight;  // null, or one real a row
  // Each of these four, if not null, holds reals that replace the number of the same name below.
  const void* q_at;
  const void* ce_weight_at;
  const void* divisor_at;
  const void* grad_output_at;
  const void* entropy_grad_output;  // null, or one real a row
  void* loss;
  void* state;
  void* nll;
  int64_t* prediction;
  void* entropy;   // in Stage::kSums it receives the moment
  void* row_loss;  // before sample_weight
  void* sums;
  void* grad;
  void* workspace;

  Stage stage;
  DType dtype, probability_dtype;
  int64_t outer, classes, inner;
  Strides logit_strides, probability_strides, grad_strides;
  int64_t class_start, class_total;
  int64_t ignore_index;
  int64_t reduce, divide_by_counted_weight;
  int64_t grad_output_per_row, has_guess, differentiable_entropy;

  double q, ce_weight, divisor, grad_output, guess;
  double label_smoothing, logit_scale, softcap, z_loss;
};

constexpr int kCallAddresses = 19;
static_assert(sizeof(Call) == 8 * (kCallAddresses + 23 + 9), "Call must have no padding");

// The planes of Call::state, each with one value a row. 1 / divisor follows the last.
enum StatePlane {
  kShift,
  kCoefficient,
  kPivotGradient,
  // With soft targets:
  kPowerScale,
  kTopShare,
  // Or with a differentiable entropy:
  kEntropyScale = kPowerScale,
  kMeanBelow,
};

// The planes of Call::sums.
enum SumsPlane {
  kTop,
  kPivotLevel,
  kPivotWeight,
  kOthers,
  kTail,
  kMass,
  kTopMass,
  kPower,
  kComplement,
  kDistance,
  kPlainMass,
  kPlainDistance,
};

RJM_INLINE int64_t row_count(const Call& call) { return call.outer * call.inner; }

RJM_INLINE bool is_soft(const Call& call) {
  return call.label_smoothing > 0 || call.probabilities != nullptr;
}

RJM_INLINE int state_planes(const Call& call) {
  return is_soft(call) || call.differentiable_entropy ? 5 : 3;
}

RJM_INLINE int64_t inverse_divisor_index(const Call& call) {
  return state_planes(call) * row_count(call);
}

template <class Real>
RJM_INLINE Real number_or_tensor(double number, const void* tensor) {
  return tensor != nullptr ? *static_cast<const Real*>(tensor) : static_cast<Real>(number);
}

// Whether Call::grad already holds this backward pass's result. A guess of 0 never counts, as it
// may have the other sign.
template <class Real>
RJM_INLINE bool guess_was_right(const Call& call) {
  if (!call.has_guess) return false;
  const Real guess = static_cast<Real>(call.guess);
  return guess != 0 && guess == number_or_tensor<Real>(call.grad_output, call.grad_output_at);
}

}  // namespace rjm
