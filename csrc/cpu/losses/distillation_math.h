// What one class adds to a divergence between the student's p and the teacher's y.
//
// Everything follows from d = log(p / y), which is a difference of logits and so keeps its digits
// where p - y has none, and from the larger of p and y. The smaller is that times exp(-|d|), so
// nothing overflows. Each class's term of the loss is at least 0, and of second order in d.
//
// A class has a *pull* P, p times the loss's slope in p. The gradient for the tempered logits is
//
//   P - p * sum(P),   or equally   (p * sum(a) - a) * overlap_weight,
//
// where a is the class's *overlap*. The first keeps its digits where the models nearly agree, and
// the second where they hardly overlap.
//
//   Amari:           a = y^(1 - q) * p^q,  P = (p - a) / (1 - q),  term = (y - a) / q + P
//   Jensen-Shannon:  a = p * log(m / ((1 - b) p)),  P = p * log(p / m),  both times 1 - b
//
// At q = 0 and q = 1 the quotients become -y * d and p * d.
#pragma once

#include "../vec_math.h"

namespace rjm {
namespace {

constexpr double kLn2 = 0.6931471805599453;

template <class V>
struct ClassTerms {
  V loss, student, pull, overlap;
};

// For a class masked with the lowest finite logit, log2(p / y) overflows where its product with a
// probability does not. So it is kept this many times smaller until then.
constexpr double kRatioHeadroom = 256;

// Each divergence takes log2(p / y) / kRatioHeadroom and max(p, y), and says how its terms make the
// gradient.
struct GradientWeights {
  double pull, overlap;
  double little_overlap;  // a sum of overlaps below which the gradient is taken from them
};

enum class AmariCase { kForward, kBetween, kReverse };

template <class Real, AmariCase Case>
struct Amari {
  using Constant = Vec<Real>;
  static constexpr bool kPullIsGradient = Case == AmariCase::kForward;
  static constexpr bool kHasOverlap = Case == AmariCase::kBetween;

  explicit Amari(double q)
      : weights{1, kHasOverlap ? 1 / (1 - q) : 0, 0.5},
        minus_q_(splat<Constant>(-q)),
        minus_rest_(splat<Constant>(q - 1)),
        minus_inverse_q_(splat<Constant>(Case == AmariCase::kForward ? 0 : -1 / q)),
        minus_inverse_rest_(splat<Constant>(Case == AmariCase::kReverse ? 0 : 1 / (q - 1))),
        square_root_(q == 0.5) {}

  template <class V>
  RJM_INLINE ClassTerms<V> terms(V small_ratio, V greater_share) const {
    using M = Math<V>;
    const V log2_ratio = small_ratio * splat<V>(kRatioHeadroom);
    const V distance = M::abs(log2_ratio);
    const auto student_leads = log2_ratio > V{};
    if constexpr (Case == AmariCase::kBetween) {
      const ExpPair<V> u = M::exp2_pair(distance * minus_q_);
      const ExpPair<V> v = square_root_ ? u : M::exp2_pair(distance * minus_rest_);
      const V overlap = greater_share * choose(student_leads, v.exp, u.exp);
      const V pull =
          choose(student_leads, greater_share, -overlap) * (v.expm1 * minus_inverse_rest_);
      const V rest = choose(student_leads, -overlap, greater_share);
      return {M::fma(rest, u.expm1 * minus_inverse_q_, pull),
              choose(student_leads, greater_share, overlap * v.exp), pull, overlap};
    } else {
      const ExpPair<V> decay = M::exp2_pair(-distance);
      const V excess = M::copysign(greater_share * decay.expm1, log2_ratio);  // p - y
      const V lesser_share = greater_share * decay.exp;
      const V to_log = splat<V>(kRatioHeadroom * kLn2);
      const V student = choose(student_leads, greater_share, lesser_share);
      if constexpr (Case == AmariCase::kForward) {
        const V teacher = choose(student_leads, lesser_share, greater_share);
        return {excess - product(teacher, small_ratio) * to_log, student, excess, V{}};
      } else {
        const V pull = product(student, small_ratio) * to_log;
        return {pull - excess, student, pull, V{}};
      }
    }
  }

  const GradientWeights weights;

 private:
  const Constant minus_q_, minus_rest_, minus_inverse_q_, minus_inverse_rest_;
  const bool square_root_;
};

// The mixture's *minor* part is the model with the smaller weight, w. The logarithm of
// m / major = 1 + w * (minor / major - 1) keeps its digits for any w, and log(m / minor) follows.
template <class Real>
struct JensenShannon {
  using Constant = Vec<Real>;
  static constexpr bool kPullIsGradient = false, kHasOverlap = true;

  explicit JensenShannon(double beta)
      : weights{1 - beta, 1 - beta, -__builtin_log1p(-beta) / 2}, student_is_minor_(beta > 0.5) {
    constexpr bool narrow = sizeof(Real) == sizeof(float);
    const double minor = lesser(beta, 1 - beta), odds = beta / (1 - beta);
    // From here on a term has reached its limit, and larger logarithms would only add rounding.
    const double far = lesser((narrow ? 20 : 42) - __builtin_log(minor), narrow ? 85.0 : 700.0);
    minor_ = splat<Constant>(minor);
    major_ = splat<Constant>(1 - minor);
    odds_ = splat<Constant>(odds);
    log_student_weight_ = splat<Constant>(__builtin_log1p(-beta));
    far_ = splat<Constant>(far);
    far_ratio_ = splat<Constant>(__builtin_exp(far_[0]));
    least_decay_ = splat<Constant>((narrow ? 0x1p-124 : 0x1p-1020) * greater(odds, 1.0));
  }

  template <class V>
  RJM_INLINE ClassTerms<V> terms(V small_ratio, V greater_share) const {
    using M = Math<V>;
    const V log2_ratio = small_ratio * splat<V>(kRatioHeadroom);
    const V distance = M::abs(log2_ratio),
            signed_for_minor = student_is_minor_ ? log2_ratio : -log2_ratio;
    const auto student_leads = log2_ratio > V{}, minor_leads = signed_for_minor > V{};
    const ExpPair<V> decay = M::exp2_pair(-distance);
    const V growth = splat<V>(1) / larger(V(least_decay_), decay.exp);
    const V lesser_share = greater_share * decay.exp;

    const V excess =
        decay.expm1 * choose(minor_leads, -smaller(V(far_ratio_), growth), splat<V>(1));
    const V over_major = M::log1p(excess * minor_);
    const V over_minor =
        over_major - M::copysign(smaller(V(far_), distance * splat<V>(kLn2)), signed_for_minor);
    const V major = choose(minor_leads, lesser_share, greater_share) * major_;
    const V minor = choose(minor_leads, greater_share, lesser_share) * minor_;

    const V student = choose(student_leads, greater_share, lesser_share);
    const V over_weighted = M::log1p(choose(student_leads, decay.exp, growth) * odds_);
    const V over_student =
        choose(distance < splat<V>(2), student_is_minor_ ? over_minor : over_major,
               over_weighted + log_student_weight_);
    return {-M::fma(major, over_major, minor * over_minor), student, -student * over_student,
            student * over_weighted};
  }

  const GradientWeights weights;

 private:
  const bool student_is_minor_;
  Constant minor_, major_, odds_, log_student_weight_, far_, far_ratio_, least_decay_;
};

}  // namespace
}  // namespace rjm
