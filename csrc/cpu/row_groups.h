// Everything that happens once a row, done for a vector's worth of consecutive rows at a time.
#pragma once

#include "elements.h"
#include "kernel.h"
#include "vec_math.h"

namespace rjm {
namespace {

// In place of a pivot's class.
constexpr int kInAnotherSlice = -1, kIgnored = -2;

RJM_INLINE int64_t row_offset(const Call& call, const Strides& strides, int64_t row) {
  if (call.outer == 1) return row * strides.inner;
  return row / call.inner * strides.outer + row % call.inner * strides.inner;
}

// `count` rows from `first`, one in each lane.
template <class Real>
struct Group {
  int64_t first;
  int count;
  Ints<Real> pivot;  // kIgnored in the lanes past `count`
};

template <class Real, bool Soft>
class RowGroups {
 public:
  using V = Vec<Real>;
  using Int = typename Simd<Real>::Int;

  explicit RowGroups(const Share& share)
      : call_(share.call),
        settings_(make_settings<V>(share.call)),
        rows_(row_count(share.call)),
        inverse_divisor_(static_cast<Real>(share.inverse_divisor)),
        upstream_(number_or_tensor<Real>(share.call.upstream, share.call.upstream_at)) {}

  const Settings<V>& settings() const { return settings_; }
  double loss() const { return loss_.total(); }

  // With probability targets, a forward pass fills in the pivots as it predicts.
  RJM_INLINE Group<Real> open(int64_t first, int count) const {
    const int64_t* classes = call_.targets != nullptr          ? call_.targets
                             : call_.stage == Stage::kBackward ? call_.prediction
                                                               : nullptr;
    if (classes == nullptr) {
      return {first, count, lane_numbers<Real>() < count ? Ints<Real>{} : Ints<Real>{} + kIgnored};
    }
    int64_t padded[kLanes<Real>];
    const int64_t* values = classes + first;
    const int64_t ignored = call_.ignore_index, start = call_.class_start, size = call_.classes;
    if (count < kLanes<Real>) {
      for (int i = 0; i < kLanes<Real>; ++i) padded[i] = i < count ? values[i] : ignored;
      values = padded;
    }
    Int pivots[kLanes<Real>];
#pragma GCC unroll 1
    for (int i = 0; i < kLanes<Real>; ++i) {
      const auto local = static_cast<uint64_t>(values[i]) - static_cast<uint64_t>(start);
      const int64_t here = local < static_cast<uint64_t>(size) ? int64_t(local) : kInAnotherSlice;
      pivots[i] = static_cast<Int>(values[i] == ignored ? kIgnored : here);
    }
    return {first, count, load_bytes<Ints<Real>>(pivots)};
  }

  // `given` is the pivots' share of the target before smoothing.
  RJM_INLINE V pivot_weight(const Group<Real>& group, V given) const {
    V weight = splat<V>(1);
    if (const Real* weights = static_cast<const Real*>(call_.weight)) {
      for (int i = 0; i < kLanes<Real>; ++i) weight[i] = weights[greater<Int>(group.pivot[i], 0)];
    }
    return group.pivot >= 0 ? share_of(given, weight, settings_) : V{};
  }

  // Writes all that the stage wants of these rows, the prediction and the gradient aside.
  RJM_INLINE RowState<V> finish(const Group<Real>& group, const RowSums<V>& sums) {
    if (call_.stage == Stage::kSums) {
      write_sums(group, sums);
      return RowState<V>{};
    }
    const FinishedRow<V> row = finish_row<Soft>(sums, call_.probabilities != nullptr, settings_);
    const auto put = [&](void* array, int plane, V values) {
      write(array, plane, group, group.pivot == kIgnored ? V{} : values);
    };
    if (call_.reduce) {
      loss_.add(group.pivot == kIgnored ? V{} : row.loss);
    } else {
      put(call_.loss, 0, row.loss);
    }
    if (call_.nll != nullptr) put(call_.nll, 0, row.nll);
    put(call_.state, kShift, row.state.shift);
    put(call_.state, kCoefficient, row.state.coefficient);
    put(call_.state, kPivotGradient, row.state.pivot_gradient);
    if constexpr (Soft) put(call_.state, kPowerScale, row.state.power_scale);
    return row.state;
  }

  RJM_INLINE RowState<V> saved_state(const Group<Real>& group) const {
    const auto get = [&](int plane) { return read(call_.state, plane, group); };
    return {get(kShift), get(kCoefficient), get(kPivotGradient), Soft ? get(kPowerScale) : V{}};
  }

  RJM_INLINE RowGradient<V> scaled(const Group<Real>& group, const RowState<V>& state) const {
    const V upstream =
        call_.upstream_per_row ? read(call_.upstream_at, 0, group) : Math<V>::splat(upstream_);
    return scale_state(state, upstream * inverse_divisor_, settings_);
  }

  // The rows whose gradient is zero whatever they hold.
  RJM_INLINE Ints<Real> silent(const Group<Real>& group) const {
    return inverse_divisor_ == 0 ? ~Ints<Real>{} : group.pivot == kIgnored;
  }

 private:
  RJM_INLINE V read(const void* array, int plane, const Group<Real>& group) const {
    return load_some(static_cast<const Real*>(array) + plane * rows_ + group.first, group.count);
  }

  RJM_INLINE void write(void* array, int plane, const Group<Real>& group, V values) const {
    store_some(static_cast<Real*>(array) + plane * rows_ + group.first, values, group.count);
  }

  void write_sums(const Group<Real>& group, const RowSums<V>& sums) const {
    const Totals<V>& t = sums.totals;
    const V planes[] = {sums.top, sums.pivot_level, sums.pivot_weight, t.others,
                        t.mass,   t.power,          t.deficit,         t.distance,
                        t.plain_mass, t.plain_distance};
    for (int plane = kTop; plane <= kPlainDistance; ++plane) {
      write(call_.sums, plane, group, planes[plane]);
    }
  }

  const Call call_;
  const Settings<V> settings_;
  const int64_t rows_;
  const Real inverse_divisor_, upstream_;
  WideSum<Real> loss_{};
};

}  // namespace
}  // namespace rjm
