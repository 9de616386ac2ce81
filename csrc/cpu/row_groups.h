// Everything that happens once a row, done for a band of consecutive rows at a time.
#pragma once

#include "kernel.h"
#include "vec_math.h"

namespace rjm {
namespace {

#ifndef RJM_STREAM_FROM_BYTES  // tests lower it
#define RJM_STREAM_FROM_BYTES (16 << 20)
#endif
constexpr int64_t kStreamFromBytes = RJM_STREAM_FROM_BYTES;

// In place of a pivot's class.
constexpr int kInAnotherSlice = -1, kIgnored = -2;

RJM_INLINE int64_t row_offset(const Call& call, const Strides& strides, int64_t row) {
  if (call.outer == 1) return row * strides.inner;
  return row / call.inner * strides.outer + row % call.inner * strides.inner;
}

RJM_INLINE int64_t element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// A gradient too large to stay in cache is written around it, which saves reading its old bytes.
RJM_INLINE bool streams_gradient(const Call& call) {
  return kCanStream && call.grad != call.logits &&
         row_count(call) * call.classes * element_bytes(call.dtype) >= kStreamFromBytes;
}

template <class Real, int N, bool Soft>
class RowGroups {
 public:
  using V = Band<Vec<Real>, N>;
  using Mask = typename V::Mask;
  using Int = typename Simd<Real>::Int;

  // `count` rows from `first`, one in each lane.
  struct Group {
    int64_t first;
    int count;
    Mask pivot;  // kIgnored in the lanes past `count`
  };

  static RJM_INLINE Mask all(Int value) { return Ints<Real>{} + value; }

  explicit RowGroups(const Share& share)
      : call_(share.call),
        settings_(make_settings<Vec<Real>>(share.call)),
        rows_(row_count(share.call)),
        inverse_divisor_(static_cast<Real>(share.inverse_divisor)),
        upstream_(number_or_tensor<Real>(share.call.upstream, share.call.upstream_at)) {}

  const Settings<Vec<Real>>& settings() const { return settings_; }
  double loss() const { return loss_.total(); }

  // With probability targets, a forward pass fills in the pivots as it predicts.
  RJM_INLINE void open(Group& group, int64_t first, int count) const {
    const int64_t* classes = call_.targets != nullptr          ? call_.targets
                             : call_.stage == Stage::kBackward ? call_.prediction
                                                               : nullptr;
    const int64_t ignored = call_.ignore_index, start = call_.class_start;
    const auto size = static_cast<uint32_t>(call_.classes);
    const auto pivot_of = [&](int lane) RJM_LAMBDA {
      // Targets are in range, so their low 32 bits tell them apart.
      const int64_t value = classes[first + lane];
      const uint32_t local = static_cast<uint32_t>(value) - static_cast<uint32_t>(start);
      return value == ignored ? kIgnored : local < size ? Int(local) : kInAnotherSlice;
    };
    group.first = first;
    group.count = count;
    if (classes != nullptr && count == V::kSize) {
      Int pivots[V::kSize];
      for (int lane = 0; lane < V::kSize; ++lane) pivots[lane] = pivot_of(lane);
      std::memcpy(&group.pivot, pivots, sizeof pivots);
    } else {
      group.pivot = choose(lane_numbers<Real, N>() < all(count), all(0), all(kIgnored));
      for (int lane = 0; classes != nullptr && lane < count; ++lane) {
        group.pivot.set(lane, pivot_of(lane));
      }
    }
  }

  // Writes all that the stage wants of these rows, the prediction and the gradient aside.
  // `pivot_given` is the pivots' share of the target before smoothing.
  RJM_NOINLINE void finish(const Group& group, RowSums<V>& sums, const V& pivot_given,
                           RowState<V>& state) {
    sums.pivot_weight =
        choose(group.pivot < all(0), V{}, share_of(pivot_given, weights(group), settings_));
    if (call_.stage == Stage::kSums) return write_sums(group, sums);

    const FinishedRow<V> row = finish_row<Soft>(sums, call_.probabilities != nullptr, settings_);
    const auto counted = [&](V values) RJM_LAMBDA {
      return choose(group.pivot == all(kIgnored), V{}, values);
    };
    state.shift = counted(row.state.shift);
    state.coefficient = counted(row.state.coefficient);
    state.pivot_gradient = counted(row.state.pivot_gradient);
    if constexpr (Soft) state.power_scale = counted(row.state.power_scale);
    const V loss = counted(row.loss), nll = counted(row.nll);
    if (call_.reduce) {
      loss_.add(add_parts(loss));
    } else {
      write(call_.loss, 0, group, loss);
    }
    if (call_.nll != nullptr) write(call_.nll, 0, group, nll);
    write(call_.state, kShift, group, state.shift);
    write(call_.state, kCoefficient, group, state.coefficient);
    write(call_.state, kPivotGradient, group, state.pivot_gradient);
    if constexpr (Soft) write(call_.state, kPowerScale, group, state.power_scale);
  }

  RJM_NOINLINE void restore(const Group& group, RowState<V>& state) const {
    state.shift = read(call_.state, kShift, group);
    state.coefficient = read(call_.state, kCoefficient, group);
    state.pivot_gradient = read(call_.state, kPivotGradient, group);
    if constexpr (Soft) state.power_scale = read(call_.state, kPowerScale, group);
  }

  RJM_INLINE RowGradient<V> scaled(const RowState<V>& state) const {
    return scale_state(state, Math<V>::splat(inverse_divisor_), settings_);
  }

  // Kernels apply it last, so that scaling a finished gradient gives the same bits.
  RJM_INLINE V upstream(const Group& group) const {
    return call_.upstream_per_row ? read(call_.upstream_at, 0, group) : Math<V>::splat(upstream_);
  }

  // The rows whose gradient is zero whatever they hold.
  RJM_INLINE Mask silent(const Group& group) const {
    return inverse_divisor_ == 0 ? all(-1) : group.pivot == all(kIgnored);
  }

 private:
  RJM_INLINE V weights(const Group& group) const {
    const Real* weight = static_cast<const Real*>(call_.weight);
    if (weight == nullptr) return splat<V>(1);
    Real gathered[V::kSize];
    for (int i = 0; i < V::kSize; ++i) gathered[i] = weight[greater<Int>(group.pivot[i], 0)];
    return load_band<N>(gathered);
  }

  RJM_INLINE V read(const void* array, int plane, const Group& group) const {
    return load_lanes<N>(static_cast<const Real*>(array) + plane * rows_ + group.first,
                         group.count);
  }

  RJM_INLINE void write(void* array, int plane, const Group& group, V values) const {
    store_lanes(static_cast<Real*>(array) + plane * rows_ + group.first, values, 0, group.count);
  }

  RJM_NOINLINE void write_sums(const Group& group, const RowSums<V>& sums) const {
    Totals<V> t{};
    for_each_total<Soft>(t, sums.totals, [](V& to, const V& from) { to = from; });
    const V planes[] = {sums.top,     sums.pivot_level, sums.pivot_weight, t.others,
                        t.mass,       t.power,          t.deficit,         t.distance,
                        t.plain_mass, t.plain_distance};
#pragma GCC unroll 1
    for (int plane = kTop; plane <= kPlainDistance; ++plane) {
      write(call_.sums, plane, group, planes[plane]);
    }
  }

  const Call call_;
  const Settings<Vec<Real>> settings_;
  const int64_t rows_;
  const Real inverse_divisor_, upstream_;
  WideSum<Real> loss_{};
};

}  // namespace
}  // namespace rjm
