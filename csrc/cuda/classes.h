// What a thread does with a few classes of its row, wherever their logits came from: adds them to
// its online softmax, or turns them into their gradient.
#pragma once

#include "kernel_args.h"
#include "partial.h"

namespace rjm {
namespace {

// Throughout, `logits` are those of the classes first, first + step, ...
//
// `WithStats` also tracks the prediction and the entropy's moment. The loops over classes are
// compiled with and without it, so that other calls pay nothing, not even a test.
template <class T, LossVariant Kind>
class RowClasses {
 public:
  static constexpr bool kAnyShares = Kind == LossVariant::kSoft;
  static constexpr bool kSoft = kAnyShares || Kind == LossVariant::kSmoothed;
  using Real = RealOf<T>;
  using RowPartial = Partial<Real, kSoft>;
  static_assert(sizeof(RowPartial) == kPartialReals * sizeof(Real));

  RJM_DEVICE RowClasses(const Call& call, const LossConstants<Real>& constants, const Row& row)
      : call_(call), s_(constants), row_(row) {
    if (has_probabilities())
      given_at_ = position_of(call, row.number).offset(call.probability_strides);
  }

  RJM_DEVICE bool has_probabilities() const { return kAnyShares && call_.probabilities != nullptr; }

  // Always true with probability targets, whose pivot is the prediction.
  RJM_DEVICE bool needs_stats() const {
    return call_.prediction != nullptr || call_.entropy != nullptr;
  }

  RJM_DEVICE bool has_entropy_gradient() const {
    return !kSoft && call_.entropy_grad_output != nullptr;
  }

  RJM_DEVICE Real level(Real logit) const {
    return is_capped() ? level_of<true>(logit, s_).value : logit;
  }

  // The sums of `partial` are relative to `top`. Makes them relative to a peak at least as high.
  template <bool WithStats = true>
  RJM_DEVICE void rebase(RowPartial& partial, Real& top, const Peak<Real>& peak) const {
    Sums<Real, kSoft>& sums = partial.sums;
    // With probability targets a partial keeps its own best class out, until a better one comes.
    // That class is at the top, so it adds nothing to the moment.
    if (WithStats && has_probabilities() && peak.index != partial.peak.index) {
      add_soft_class(sums.totals, shift_of(top) - top, sums.pivot_share, s_);
      sums.pivot_share = 0;
    }
    const Real higher = level(peak.logit);
    if (higher != top) {
      if constexpr (WithStats) {
        sums.moment = raise_moment(sums.moment, sums.totals.others, higher - top, s_);
      }
      raise_shift<kSoft, kSoft || WithStats>(sums.totals, higher - top, s_);
    }
    top = higher;
    partial.peak = peak;
  }

  template <bool WithStats, int N>
  RJM_DEVICE void add(RowPartial& partial, Real& top, Fragment<Real, N> logits, int first,
                      int step) const {
    const Peak<Real> peak = peak_of<WithStats>(logits, first, step);
    if (WithStats ? peak.beats(partial.peak) : peak.logit > partial.peak.logit) {
      rebase<WithStats>(partial, top, peak);
    }
    Fragment<Real, N>& levels = logits;
    if (is_capped()) {
      RJM_UNROLL
      for (Real& value : levels.at) value = level_of<true>(value, s_).value;
    }

    // Summed apart, these few add one rounding to the running sums instead of N.
    Sums<Real, kSoft> few{};
    if constexpr (Kind == LossVariant::kSmoothed) {
      add_evenly_smoothed<WithStats>(few, partial, shift_of(top), levels, first, step);
    } else {
      add_levels<WithStats>(few, partial, shift_of(top), levels, first, step);
    }
    if constexpr (kSoft || WithStats) {
      for_each_total<kSoft>(partial.sums.totals, few.totals, [](Real& sum, Real x) { sum += x; });
    } else {
      partial.sums.totals.others += few.totals.others;
    }
    if constexpr (WithStats) partial.sums.moment += few.moment;
  }

  // Without `MayHaveEntropy` there is not even a test for the entropy's gradient.
  template <bool MayHaveEntropy = true, int N>
  RJM_DEVICE Fragment<Real, N> gradient(const RowGradient<Real>& factors,
                                        const Fragment<Real, N>& logits, int first,
                                        int step) const {
    Fragment<Real, N> shares{};
    if constexpr (kSoft) shares = shares_of(given_of<N>(first, step), first, step);
    const bool with_entropy = MayHaveEntropy && has_entropy_gradient();
    Fragment<Real, N> values;
    if (is_capped()) {
      RJM_UNROLL
      for (int k = 0; k < N; ++k) {
        const Level<Real> level = level_of<true>(logits.at[k], s_);
        const Real below = factors.shift - level.value;
        Real value = class_gradient<kSoft>(below, shares.at[k], factors, s_);
        if (first + k * step == row_.pivot) value = factors.pivot_gradient;
        if (with_entropy) value = add_entropy_gradient(value, below, factors, s_);
        values.at[k] = value * level.slope;
      }
    } else {
      RJM_UNROLL
      for (int k = 0; k < N; ++k) {
        values.at[k] =
            class_gradient<kSoft>(factors.shift - logits.at[k], shares.at[k], factors, s_);
      }
      at_class<N>(row_.pivot, first, step, [&](int k) { values.at[k] = factors.pivot_gradient; });
      if (with_entropy) {
        RJM_UNROLL
        for (int k = 0; k < N; ++k) {
          values.at[k] =
              add_entropy_gradient(values.at[k], factors.shift - logits.at[k], factors, s_);
        }
      }
    }
    return values;
  }

 private:
  RJM_DEVICE bool is_capped() const {
    return kAnyShares ? call_.softcap > 0 : Kind == LossVariant::kCapped;
  }

  // These two leave the pivot in `partial`, and add the other classes to `few`.
  template <bool WithStats, int N>
  RJM_DEVICE void add_levels(Sums<Real, kSoft>& few, RowPartial& partial, Real shift,
                             Fragment<Real, N> levels, int first, int step) const {
    const bool probabilities = WithStats && has_probabilities();
    Fragment<Real, N> shares{};
    if constexpr (kSoft) {
      Fragment<Real, N> given{};
      if constexpr (WithStats) given = given_of<N>(first, step);
      shares = shares_of(given, first, step);
      if (probabilities) {
        RJM_UNROLL
        for (int k = 0; k < N; ++k) add_plain_class(few.totals, shift - levels.at[k], given.at[k]);
      }
    }
    at_class<N>(probabilities ? partial.peak.index : row_.pivot, first, step, [&](int k) {
      partial.sums.pivot_level = probabilities ? 0 : levels.at[k];
      partial.sums.pivot_share = shares.at[k];
      levels.at[k] = minus_infinity<Real>();
      shares.at[k] = 0;
    });
    RJM_UNROLL
    for (int k = 0; k < N; ++k) {
      const Real below = shift - levels.at[k], exp = add_class(few.totals, below, shares.at[k]);
      if constexpr (kSoft || WithStats) add_to_tail(few.totals, exp, below);
      if constexpr (WithStats) few.moment = add_to_moment(few.moment, exp, below);
    }
  }

  template <bool WithStats, int N>
  RJM_DEVICE void add_evenly_smoothed(Sums<Real, kSoft>& few, RowPartial& partial, Real shift,
                                      Fragment<Real, N> levels, int first, int step) const {
    Real count = N, at_top = 0, power = 0, distance = 0;
    RJM_UNROLL
    for (const Real level : levels.at)
      distance = Math<Real>::fma(s_.spread, shift - level, distance);
    at_class<N>(row_.pivot, first, step, [&](int pivot) {
      partial.sums.pivot_level = levels.at[pivot];
      levels.at[pivot] = minus_infinity<Real>();
      count = N - 1, distance = 0;
      RJM_UNROLL
      for (int k = 0; k < N; ++k) {
        if (k != pivot) distance = Math<Real>::fma(s_.spread, shift - levels.at[k], distance);
      }
    });
    RJM_UNROLL
    for (const Real level : levels.at) {
      const Real below = shift - level, exp = exp_of(below, s_);
      const Real class_power = Math<Real>::exp2(below * -s_.q_unit_log2);
      if (below == 0) {
        at_top += 1;
      } else {
        few.totals.tail += exp;
        power += class_power;
      }
      if constexpr (WithStats) few.moment = add_to_moment(few.moment, exp, below);
    }
    count -= at_top;
    few.totals.others = few.totals.tail + at_top;
    few.totals.mass = s_.spread * count;
    few.totals.top_mass = s_.spread * at_top;
    few.totals.power = s_.spread * power;
    few.totals.complement = s_.spread * (count - power);
    few.totals.distance = distance;
  }

  // Returns exp(gap).
  RJM_DEVICE Real add_class(Totals<Real>& totals, Real below, Real share) const {
    if constexpr (kSoft) {
      return add_soft_class(totals, below, set_top_aside(totals, below, share), s_);
    } else {
      const Real exp = exp_of(below, s_);
      totals.others += exp;
      return exp;
    }
  }

  template <int N, class Visit>
  static RJM_DEVICE void at_class(int wanted, int first, int step, Visit visit) {
    if (static_cast<unsigned>(wanted - first) >= static_cast<unsigned>(N * step)) return;
    RJM_UNROLL
    for (int k = 0; k < N; ++k) {
      if (first + k * step == wanted) visit(k);
    }
  }

  // Without a prediction this passes over NaN, which reaches the sums through its exponential.
  template <bool WithStats, int N>
  RJM_DEVICE Peak<Real> peak_of(const Fragment<Real, N>& logits, int first, int step) const {
    Peak<Real> peak{logits.at[0], INT_MAX};
    if constexpr (WithStats) {
      peak.index = first;
      RJM_UNROLL
      for (int k = 1; k < N; ++k) {
        if (!(logits.at[k] <= peak.logit) && peak.logit == peak.logit) {
          peak = {logits.at[k], first + k * step};
        }
      }
    } else {
      RJM_UNROLL
      for (int k = 1; k < N; ++k) peak.logit = Math<Real>::max(peak.logit, logits.at[k]);
    }
    return peak;
  }

  template <int N>
  RJM_DEVICE Fragment<Real, N> given_of(int first, int step) const {
    if (!has_probabilities()) return {};
    const Strides& strides = call_.probability_strides;
    const int64_t at = given_at_ + first * strides.classes;
    if (sizeof(T) < sizeof(Real) && call_.probability_dtype == call_.dtype) {
      return load_fragment<N>(static_cast<const T*>(call_.probabilities) + at,
                              step * strides.classes);
    }
    return load_fragment<N>(static_cast<const Real*>(call_.probabilities) + at,
                            step * strides.classes);
  }

  template <int N>
  RJM_DEVICE Fragment<Real, N> shares_of(Fragment<Real, N> given, int first, int step) const {
    RJM_UNROLL
    for (Real& value : given.at) value = kAnyShares ? share_of(value, Real(1), s_) : s_.spread;
    if (kAnyShares && call_.weight != nullptr) {
      const auto weights = load_fragment<N>(static_cast<const Real*>(call_.weight) + first, step);
      RJM_UNROLL
      for (int k = 0; k < N; ++k) given.at[k] *= weights.at[k];
    }
    return given;
  }

  const Call& call_;
  const LossConstants<Real>& s_;
  const Row& row_;
  int64_t given_at_ = 0;
};

}  // namespace
}  // namespace rjm
