// The mathematics of one row, for every native kernel.
//
// V is a real, or a vector of reals with one row or one class in each lane. The includer
// specialises Math<V> (see its declaration). LossConstants hold an S, which converts to V.
//
// A class's *level* is its logit z, or tanh(z * logit_scale / softcap) under a softcap, so that
// x = level * unit. Levels are subtracted before they are scaled, which keeps large logits exact:
//
//   gap = (level - top) * unit,   p = exp(gap) / total,   u = weight * smoothed target.
//
// One class, the *pivot*, stays out of the sums: the target, or for probability targets the
// prediction. Then 1 - p_pivot is others / total, and nothing cancels on a confident row.
// With a = u * (p^q / 2 + ce_weight), the gradient p * (sum a + 2 z_loss logsumexp) - a becomes
//
//   exp(gap) * coefficient - u * (exp(q gap) * power_scale + ce_weight)
//
// for every class but the pivot, whose gradient finish_row gives outright.
//
// A row may be confident of another class than the pivot. Then p rounds to 1, and with smoothing
// the two terms above cancel at that class. So the *tail*, which is all that lies below the top, is
// summed apart, and finish_row takes the top's own term out of the coefficient.
//
// The entropy's gradient is p * (mean gap - gap) for every class, with the mean taken under p.
//
// At q = 0 the bounded term is half of cross entropy. make_constants moves it into ce_weight, so
// no kernel has a case for it.
#pragma once

#include "call.h"

namespace rjm {
// Internal linkage: the linker must not share code between files built for different processors.
namespace {

template <class V>
struct ExpPair {
  V exp, expm1;
};

// Needs:
//   using Real;
//   static V splat(Real), fma(V, V, V), abs(V), copysign(V magnitude, V sign), log1p(V);
//   static V exp2(V); static ExpPair<V> exp2_pair(V);  // for x <= 0 or about; -inf gives 0
template <class V>
struct Math;

constexpr double kLog2E = 1.4426950408889634;

template <class V>
RJM_INLINE V splat(double value) {
  return Math<V>::splat(static_cast<typename Math<V>::Real>(value));
}

template <class V>
RJM_INLINE V minus_infinity() {
  return splat<V>(-__builtin_huge_val());
}

template <class V>
RJM_INLINE V not_a_number() {
  return splat<V>(__builtin_nan(""));
}

// The conditional operator, which class types cannot overload.
template <class Mask, class V>
RJM_INLINE V choose(Mask mask, V chosen, V otherwise) {
  return mask ? chosen : otherwise;
}

// A term with no weight adds zero, even if its value is infinite.
template <class V>
RJM_INLINE V product(V weight, V value) {
  return weight * choose(weight == V{}, V{}, value);
}

template <class V>
struct LossConstants {
  V q, ce_weight, z_loss, logit_scale;
  V half, half_over_q;  // the bounded term's weight: 1/2, or 0 if it has moved into ce_weight
  V unit, unit_log2, q_unit_log2;
  V cap_decay_log2;     // -2 * logit_scale / softcap, for exp2
  V keep, spread;       // smoothed target = keep * given + spread
  bool square_root;     // q is 1/2, so one exponential gives both p and p^q
  bool tiny_q;          // q * log p may underflow
  bool needs_distance;  // or else the loss does not depend on Totals::distance
  bool weighted;        // or else all classes but an index target have the share `spread`
  bool plain;           // no option is set that finish_plain_row leaves out
};

template <class Real>
RJM_INLINE Real at_least_normal(Real value) {
  const Real smallest = sizeof(Real) == sizeof(float) ? Real(0x1p-126) : Real(0x1p-1022);
  return value < smallest ? smallest : value;
}

// Sets the constants that depend on q and ce_weight. If those are tensors, a GPU does it itself.
template <class V, class Real>
RJM_INLINE void set_mixture(LossConstants<V>& s, const Call& call, Real unit_log2) {
  const Real given_q = number_or_tensor<Real>(call.q, call.q_at);
  const bool bounded = call.q_at != nullptr ? given_q != 0 : call.q != 0;
  const Real q = bounded ? at_least_normal(given_q) : Real(0.5), half = bounded ? Real(0.5) : 0;
  const Real ce_weight = number_or_tensor<Real>(call.ce_weight, call.ce_weight_at);
  s.q = Math<V>::splat(q);
  s.half = Math<V>::splat(half);
  s.half_over_q = Math<V>::splat(half / q);
  s.ce_weight = Math<V>::splat(ce_weight + (Real(0.5) - half));
  s.q_unit_log2 = Math<V>::splat(at_least_normal(q * unit_log2));
  s.square_root = q == Real(0.5);
  s.tiny_q = q < Real(1e-10);
  s.needs_distance = !bounded || ce_weight != 0 || s.tiny_q;
  s.plain = s.square_root && !s.needs_distance && call.z_loss == 0;
}

template <class V>
RJM_INLINE LossConstants<V> make_constants(const Call& call) {
  const double unit = call.softcap > 0 ? call.softcap : call.logit_scale;
  const auto unit_log2 = static_cast<typename Math<V>::Real>(unit * kLog2E);
  LossConstants<V> s;
  set_mixture(s, call, unit_log2);
  s.z_loss = splat<V>(call.z_loss);
  s.logit_scale = splat<V>(call.logit_scale);
  s.unit = splat<V>(unit);
  s.unit_log2 = Math<V>::splat(unit_log2);
  s.cap_decay_log2 = splat<V>(-2 * kLog2E * call.logit_scale / unit);
  s.keep = splat<V>(1 - call.label_smoothing);
  s.spread = splat<V>(call.label_smoothing / static_cast<double>(call.class_total));
  s.weighted = call.weight != nullptr;
  return s;
}

template <class V>
struct Level {
  V value;
  V slope;  // dx/dz over logit_scale
};

// tanh and its slope from exp(-2|x|): both keep their digits at zero and far out. A kernel may
// specialise this.
template <class V, class S>
RJM_INLINE Level<V> capped_level(V logit, const LossConstants<S>& s) {
  const ExpPair<V> decay = Math<V>::exp2_pair(Math<V>::abs(logit) * s.cap_decay_log2);
  const V inverse = splat<V>(1) / (decay.expm1 + splat<V>(2));
  const V small = decay.expm1 * inverse, to_one = splat<V>(2) * decay.exp * inverse;
  const V tanh =
      Math<V>::copysign(choose(to_one < splat<V>(0.5), splat<V>(1) - to_one, small), logit);
  return {choose(logit == minus_infinity<V>(), logit, tanh), splat<V>(2) * to_one * inverse};
}

template <bool Capped, class V, class S>
RJM_INLINE Level<V> level_of(V logit, const LossConstants<S>& s) {
  if constexpr (Capped) {
    return capped_level(logit, s);
  } else {
    return {logit, splat<V>(1)};
  }
}

// What to subtract from levels: a shard whose classes are all masked must sum to 0, not NaN.
template <class V>
RJM_INLINE V shift_of(V top) {
  return choose(top == minus_infinity<V>(), V{}, top);
}

// Sums over classes, relative to one shift. No term is negative unless a weight is.
template <class V>
struct Totals {
  V others;  // exp(gap)
  V tail;    // exp(gap) below the top; only for index targets that are smoothed, or for the entropy
  // Soft targets only:
  V mass;        // u
  V top_mass;    // u at the top, which `mass` and `power` then lack; needed for index targets only
  V power;       // u * exp(q gap)
  V complement;  // u * (1 - exp(q gap))
  V distance;    // u * (shift - level)
  // Probability targets only, for the plain log-likelihood. These two include the pivot.
  V plain_mass;      // given
  V plain_distance;  // given * (shift - level)
};

// Calls visit(a.sum, b.sum) for each sum in use.
template <bool Soft, class A, class B, class Visit>
RJM_INLINE void for_each_total(A& a, B& b, Visit visit) {
  visit(a.others, b.others);
  visit(a.tail, b.tail);
  if constexpr (Soft) {
    visit(a.mass, b.mass);
    visit(a.top_mass, b.top_mass);
    visit(a.power, b.power);
    visit(a.complement, b.complement);
    visit(a.distance, b.distance);
    visit(a.plain_mass, b.plain_mass);
    visit(a.plain_distance, b.plain_distance);
  }
}

template <class V>
struct RowSums {
  V top;
  V pivot_level;   // -inf if the pivot lies in another shard
  V pivot_weight;  // its u; 0 if it lies in another shard
  Totals<V> totals;
};

template <class V, class S>
RJM_INLINE V share_of(V given, V weight, const LossConstants<S>& s) {
  return Math<V>::fma(given, s.keep, s.spread) * weight;
}

// `below` is shift - level throughout. To leave a class out, pass +inf and a share of 0.
template <class V, class S>
RJM_INLINE V exp_of(V below, const LossConstants<S>& s) {
  return Math<V>::exp2(below * -s.unit_log2);
}

// exp_of, where `power` is exp(q gap).
template <class V, class S>
RJM_INLINE V exp_given_power(V power, V below, const LossConstants<S>& s) {
  return s.square_root ? power * power : exp_of(below, s);
}

template <class V>
RJM_INLINE void add_to_tail(Totals<V>& t, V exp, V below) {
  t.tail += choose(below == V{}, V{}, exp);
}

// Returns the share that is left for add_soft_class.
template <class V>
RJM_INLINE V set_top_aside(Totals<V>& t, V below, V share) {
  t.top_mass += choose(below == V{}, share, V{});
  return choose(below == V{}, V{}, share);
}

// Returns exp(gap).
template <class V, class S>
RJM_INLINE V add_soft_class(Totals<V>& t, V below, V share, const LossConstants<S>& s) {
  const ExpPair<V> power = Math<V>::exp2_pair(below * -s.q_unit_log2);
  const V exp = exp_given_power(power.exp, below, s);
  t.others += exp;
  t.mass += share;
  t.power = Math<V>::fma(share, power.exp, t.power);
  t.complement = Math<V>::fma(-share, power.expm1, t.complement);
  t.distance += product(share, below);
  return exp;
}

template <class V>
RJM_INLINE void add_plain_class(Totals<V>& t, V below, V given) {
  t.plain_mass += given;
  t.plain_distance += product(given, below);
}

// Makes the sums relative to a shift that is `rise` higher. After sums of masked classes alone,
// pass +inf.
template <bool Soft, bool WithTail = true, class V, class S>
RJM_INLINE void raise_shift(Totals<V>& t, V rise, const LossConstants<S>& s) {
  t.others *= exp_of(rise, s);
  if constexpr (WithTail) t.tail = choose(rise == V{}, t.tail, t.others);
  if constexpr (Soft) {
    const V overtaken = choose(rise == V{}, V{}, t.top_mass);
    t.top_mass -= overtaken;
    t.mass += overtaken;
    t.power += overtaken;
    const ExpPair<V> power = Math<V>::exp2_pair(rise * -s.q_unit_log2);
    t.complement -= t.power * power.expm1;
    t.power *= power.exp;
    t.distance += product(t.mass, rise);
    t.plain_distance += product(t.plain_mass, rise);
  }
}

// The softmax's denominator, relative to the shift.
template <class V>
struct Normalizer {
  V pivot_below, pivot_exp;
  V tail;  // with the pivot
  V total, log_total;
};

// NaN, +inf or no unmasked class in the row makes log_total NaN.
template <bool WithTail, class V, class S>
RJM_INLINE Normalizer<V> normalizer_of(const RowSums<V>& sums, const LossConstants<S>& s) {
  const V below = shift_of(sums.top) - sums.pivot_level, others = sums.totals.others;
  const ExpPair<V> pivot = Math<V>::exp2_pair(below * -s.unit_log2);
  const V total = others + pivot.exp, tail = WithTail ? sums.totals.tail + pivot.exp : V{};
  V excess = others + pivot.expm1;
  if constexpr (WithTail) {
    // One class is alone at the top, and it is not the pivot.
    excess = choose((tail < splat<V>(0.5)) & (total < splat<V>(1.5)), tail, excess);
  }
  const V log_total = choose(total > V{}, Math<V>::log1p(excess), not_a_number<V>());
  return {below, pivot.exp, tail, total, log_total};
}

// What the entropy's gradient needs of a row: it is exp(gap) * scale * (below - mean_below).
template <class V>
struct EntropyState {
  V scale, mean_below;
};

template <class V>
struct RowState {
  V shift, coefficient, pivot_gradient;
  V power_scale;
  V top_share;  // the u whose term has been taken out of the coefficient, or 0
  EntropyState<V> entropy;
};

template <class V>
struct FinishedRow {
  V loss, nll;
  RowState<V> state;
};

// NaN, +inf or no unmasked class in the row makes every result NaN.
template <bool Soft, class V, class S>
RJM_INLINE FinishedRow<V> finish_row(const RowSums<V>& sums, bool probability_targets,
                                     const LossConstants<S>& s) {
  using M = Math<V>;
  const Totals<V>& t = sums.totals;
  const V half = s.half, minus_q_log2 = s.q * splat<V>(-kLog2E);
  const Normalizer<V> n = normalizer_of<Soft>(sums, s);
  const V shift = shift_of(sums.top), inverse_total = splat<V>(1) / n.total, log_sum = n.log_total;
  const V nll = M::fma(n.pivot_below, s.unit, log_sum);
  const V logsumexp = M::fma(shift, s.unit, log_sum), z_term = s.z_loss * logsumexp;

  const ExpPair<V> pivot_power = M::exp2_pair(nll * minus_q_log2);
  const V pivot_term = sums.pivot_weight * M::fma(pivot_power.exp, half, s.ce_weight);
  V complement = -sums.pivot_weight * pivot_power.expm1;
  V cross = product(sums.pivot_weight, nll);
  V mass = sums.pivot_weight;
  V rest = z_term + z_term, rest_in_coefficient = rest;

  FinishedRow<V> row{};
  row.nll = nll;
  if constexpr (Soft) {
    const ExpPair<V> power = M::exp2_pair(log_sum * minus_q_log2);
    row.state.power_scale = power.exp * half;
    complement += M::fma(-(t.power + t.top_mass), power.expm1, t.complement);
    cross += M::fma(t.distance, s.unit, (t.mass + t.top_mass) * log_sum);
    mass += t.mass + t.top_mass;

    const V per_top_share = row.state.power_scale + s.ce_weight;
    const V rest_below = rest + M::fma(t.power, row.state.power_scale, s.ce_weight * t.mass);
    rest = M::fma(t.top_mass, per_top_share, rest_below);
    // The top's term cancels if the tail is small, and all classes at the top have one share.
    const auto cancels =
        (n.tail < splat<V>(0.5)) & (n.total < splat<V>(s.weighted ? 1.5 : __builtin_huge_val()));
    row.state.top_share = choose(cancels, s.weighted ? t.top_mass : V(s.spread), V{});
    rest_in_coefficient =
        choose(cancels, M::fma(-row.state.top_share * per_top_share, n.tail, rest_below), rest);
    if (probability_targets) row.nll = M::fma(t.plain_distance, s.unit, t.plain_mass * log_sum);
  }
  V bounded = complement * s.half_over_q;
  if (s.tiny_q) {
    // Where q * log p is so small that the complement may have underflowed, the limit is exact.
    const auto at_limit = M::abs(cross * s.q) < M::abs(mass) * splat<V>(1e-24);
    bounded = choose(at_limit, cross * half, bounded);
  }
  row.loss = bounded + M::fma(z_term, logsumexp, product<V>(s.ce_weight, cross));
  row.state.shift = shift;
  row.state.coefficient = (pivot_term + rest_in_coefficient) * inverse_total;
  row.state.pivot_gradient = M::fma(n.pivot_exp, rest, -pivot_term * t.others) * inverse_total;
  return row;
}

// The entropy needs one more sum, the *moment*: exp(gap) * below, over all classes but the pivot.
// It stays out of Totals, so that only calls which ask for the entropy pay for it.
template <class V>
RJM_INLINE V add_to_moment(V moment, V exp, V below) {
  return choose(exp == V{}, moment, Math<V>::fma(exp, below, moment));
}

// raise_shift for the moment. `others` is the sum before it is raised.
template <class V, class S>
RJM_INLINE V raise_moment(V moment, V others, V rise, const LossConstants<S>& s) {
  const V decay = exp_of(rise, s);
  return Math<V>::fma(others, product(decay, rise), moment * decay);
}

template <class V>
struct RowEntropy {
  V value;
  EntropyState<V> state;
};

template <class V, class S>
RJM_INLINE RowEntropy<V> entropy_of(const RowSums<V>& sums, V moment, const LossConstants<S>& s) {
  const Normalizer<V> n = normalizer_of<true>(sums, s);
  const V mean_below = add_to_moment(moment, n.pivot_exp, n.pivot_below) / n.total;
  return {Math<V>::fma(mean_below, s.unit, n.log_total), {V(s.unit) / n.total, mean_below}};
}

// finish_row without the nll, for one-hot targets, q = 1/2 and no ce_weight or z_loss: then no
// logarithm is needed. It also needs Math<V>::sqrt.
template <class V, class S>
RJM_INLINE FinishedRow<V> finish_plain_row(const RowSums<V>& sums, const LossConstants<S>& s) {
  const V one = splat<V>(1), shift = shift_of(sums.top);
  const V root = Math<V>::exp2((shift - sums.pivot_level) * -s.q_unit_log2);
  const V inverse_total = one / Math<V>::fma(root, root, sums.totals.others);
  const V root_p = root * Math<V>::sqrt(inverse_total), miss = sums.totals.others * inverse_total;
  const V pivot_term = sums.pivot_weight * root_p * splat<V>(0.5);
  return {sums.pivot_weight * miss / (one + root_p),
          V{},
          {shift, pivot_term * inverse_total, -pivot_term * miss, V{}, V{}, {}}};
}

// A row's state, times everything that scales its gradient.
template <class V>
struct RowGradient {
  V shift, coefficient, pivot_gradient, power_scale, ce_weight, top_share;
  EntropyState<V> entropy;
};

// `factor` is what multiplies the row's loss, and `entropy_factor` its entropy.
template <class V, class S>
RJM_INLINE RowGradient<V> scale_state(const RowState<V>& state, V factor, V entropy_factor,
                                      const LossConstants<S>& s) {
  factor *= s.logit_scale;
  return {state.shift,
          state.coefficient * factor,
          state.pivot_gradient * factor,
          state.power_scale * factor,
          s.ce_weight * factor,
          state.top_share,
          {state.entropy.scale * s.logit_scale * entropy_factor, state.entropy.mean_below}};
}

template <class V>
RJM_INLINE V soft_gradient(V exp, V power, V share, const RowGradient<V>& row) {
  // At the top these two have the same bits.
  const V term = share * Math<V>::fma(power, row.power_scale, row.ce_weight);
  const V top_term = row.top_share * (row.power_scale + row.ce_weight);
  return Math<V>::fma(exp, row.coefficient, Math<V>::fma(exp, top_term, -term));
}

// The gradient of any class but the pivot, before Level::slope.
template <bool Soft, class V, class S>
RJM_INLINE V class_gradient(V below, V share, const RowGradient<V>& row,
                            const LossConstants<S>& s) {
  if constexpr (Soft) {
    const V power = Math<V>::exp2(below * -s.q_unit_log2);
    return soft_gradient(exp_given_power(power, below, s), power, share, row);
  } else {
    return exp_of(below, s) * row.coefficient;
  }
}

// Adds the entropy's part to the gradient of any class, the pivot too, before Level::slope.
template <class V, class S>
RJM_INLINE V add_entropy_gradient(V gradient, V below, const RowGradient<V>& row,
                                  const LossConstants<S>& s) {
  const V deviation = product(exp_of(below, s), below - row.entropy.mean_below);
  return Math<V>::fma(deviation, row.entropy.scale, gradient);
}

}  // namespace
}  // namespace rjm
