// Everything that happens once a row, done for a band of consecutive rows at a time.
#pragma once

#include "kernel.h"
#include "vec_math.h"

namespace rjm {
namespace {

// In place of a pivot's class.
constexpr int kInAnotherShard = -1, kIgnored = -2;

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

  explicit RowGroups(const Task& task)
      : call_(task.call),
        constants_(make_constants<Vec<Real>>(task.call)),
        rows_(row_count(task.call)),
        inverse_divisor_(static_cast<Real>(task.inverse_divisor)),
        grad_output_(number_or_tensor<Real>(task.call.grad_output, task.call.grad_output_at)),
        skips_weightless_(task.call.sample_weight != nullptr && task.call.nll == nullptr &&
                          task.call.entropy == nullptr && task.call.row_loss == nullptr &&
                          task.call.stage != Stage::kSums) {}

  const LossConstants<Vec<Real>>& constants() const { return constants_; }
  double loss() const { return loss_.total(); }

  // With probability targets, a forward pass fills in the pivots as it predicts.
  RJM_INLINE void open(Group& group, int64_t first, int count) const {
    read_pivots(group, first, count);
    if (skips_weightless_) {
      group.pivot = choose(sample_weights(group) == V{}, all(kIgnored), group.pivot);
    }
  }

  RJM_INLINE void read_pivots(Group& group, int64_t first, int count) const {
    const int64_t* classes = call_.targets != nullptr          ? call_.targets
                             : call_.stage == Stage::kBackward ? call_.prediction
                                                               : nullptr;
    const int64_t ignored = call_.ignore_index, start = call_.class_start;
    group.first = first;
    group.count = count;
    if (classes != nullptr && count == V::kSize && ignored == static_cast<int32_t>(ignored)) {
      Mask value;
      RJM_EACH_PART(N)
      value.part[k] = load_small_integers<Real>(classes + first + k * kLanes<Real>);
      const Mask skipped = value == all(static_cast<Int>(ignored));
      const Mask local = (value & ~skipped) - all(static_cast<Int>(start));
      const Mask elsewhere = (local < all(0)) | (local > all(static_cast<Int>(call_.classes - 1)));
      static_assert(kInAnotherShard == ~0 && kIgnored == kInAnotherShard + ~0);
      group.pivot = (local | elsewhere | skipped) + skipped;
      return;
    }
    group.pivot = choose(lane_numbers<Real, N>() < all(count), all(0), all(kIgnored));
    for (int lane = 0; classes != nullptr && lane < count; ++lane) {
      const int64_t value = classes[first + lane];
      const bool here = value >= start && value - start < call_.classes;
      group.pivot.set(lane, value == ignored ? kIgnored
                            : here           ? Int(value - start)
                                             : kInAnotherShard);
    }
  }

  // Fetches what a later group reads and writes for each row.
  RJM_INLINE void look_ahead(int64_t first) const {
    if (first + V::kSize > rows_) return;
    const auto fetch = [&](const auto* array) RJM_LAMBDA {
      if (array != nullptr) prefetch<V::kSize>(array + first, 0);
    };
    fetch(call_.targets);
    fetch(call_.prediction);
    fetch(static_cast<const Real*>(call_.nll));
    fetch(static_cast<const Real*>(call_.entropy));
    fetch(static_cast<const Real*>(call_.sample_weight));
    for (int plane = 0; call_.state != nullptr && plane < (Soft ? 5 : 3); ++plane) {
      fetch(static_cast<const Real*>(call_.state) + plane * rows_);
    }
  }

  // The first row after this one whose logits a forward pass reads, or else `end`.
  RJM_INLINE int64_t next_to_read(int64_t row, int64_t end) const {
    const auto skipped = [&] {
      return (call_.targets != nullptr && call_.targets[row] == call_.ignore_index) ||
             (skips_weightless_ && static_cast<const Real*>(call_.sample_weight)[row] == 0);
    };
    do ++row;
    while (row < end && call_.prediction == nullptr && skipped());
    return row;
  }

  // `given` is the pivots' share of the target before smoothing.
  RJM_INLINE V pivot_weights(const Group& group, const V& given) const {
    return choose(group.pivot < all(0), V{}, share_of(given, weights(group), constants_));
  }

  // Writes all that the stage wants of these rows, the prediction and the gradient aside.
  RJM_NOINLINE void finish(const Group& group, const RowSums<V>& sums, const V& moment,
                           RowState<V>& state) {
    if (call_.entropy != nullptr) write_entropy(group, sums, moment, state.entropy);
    if (call_.stage == Stage::kSums) return write_sums(group, sums);

    if (!Soft && constants_.plain) {
      record(group, finish_plain_row(sums, constants_), state);
      if (call_.nll == nullptr) return;
    }
    const FinishedRow<V> row = finish_row<Soft>(sums, call_.probabilities != nullptr, constants_);
    if (call_.nll != nullptr) write(call_.nll, 0, group, counted(group, row.nll));
    if (Soft || !constants_.plain) record(group, row, state);
  }

  RJM_NOINLINE void restore(const Group& group, RowState<V>& state) const {
    state.shift = read(call_.state, kShift, group);
    state.coefficient = read(call_.state, kCoefficient, group);
    state.pivot_gradient = read(call_.state, kPivotGradient, group);
    if constexpr (Soft) {
      state.power_scale = read(call_.state, kPowerScale, group);
      state.top_share = read(call_.state, kTopShare, group);
    } else if (call_.entropy_grad_output != nullptr) {
      state.entropy = {read(call_.state, kEntropyScale, group),
                       read(call_.state, kMeanBelow, group)};
    }
  }

  RJM_INLINE RowGradient<V> scaled(const Group& group, const RowState<V>& state) const {
    V factor = Math<V>::splat(inverse_divisor_);
    if (call_.sample_weight != nullptr) factor *= sample_weights(group);
    const void* const of_entropy = Soft ? nullptr : call_.entropy_grad_output;
    const RowGradient<V> row =
        scale_state(state, factor, of_entropy ? read(of_entropy, 0, group) : V{}, constants_);
    // Apart from the factor, which could over- or underflow with it where the gradient does not.
    const V grad_output = call_.grad_output_per_row ? read(call_.grad_output_at, 0, group)
                                                    : Math<V>::splat(grad_output_);
    return {row.shift,
            row.coefficient * grad_output,
            row.pivot_gradient * grad_output,
            row.power_scale * grad_output,
            row.ce_weight * grad_output,
            row.top_share,
            row.entropy};
  }

  // The rows whose gradient is zero whatever they hold.
  RJM_INLINE Mask silent(const Group& group) const {
    const Mask ignored = inverse_divisor_ == 0 ? all(-1) : group.pivot == all(kIgnored);
    return call_.sample_weight != nullptr ? ignored | (sample_weights(group) == V{}) : ignored;
  }

  // This group's part of a plane of one real a row.
  RJM_INLINE V read(const void* array, int plane, const Group& group) const {
    return load_lanes<N>(static_cast<const Real*>(array) + plane * rows_ + group.first,
                         group.count);
  }

 private:
  static RJM_INLINE V counted(const Group& group, V values) {
    return choose(group.pivot == all(kIgnored), V{}, values);
  }

  RJM_INLINE void record(const Group& group, const FinishedRow<V>& row, RowState<V>& state) {
    V loss = counted(group, row.loss);
    if (call_.row_loss != nullptr) write(call_.row_loss, 0, group, loss);
    if (call_.sample_weight != nullptr) loss = counted(group, product(sample_weights(group), loss));
    if (call_.reduce) {
      loss_.add(add_parts(loss));
    } else {
      write(call_.loss, 0, group, loss);
    }
    state.shift = counted(group, row.state.shift);
    state.coefficient = counted(group, row.state.coefficient);
    state.pivot_gradient = counted(group, row.state.pivot_gradient);
    if constexpr (Soft) {
      state.power_scale = counted(group, row.state.power_scale);
      state.top_share = counted(group, row.state.top_share);
    }
    if (call_.state == nullptr) return;
    write(call_.state, kShift, group, state.shift);
    write(call_.state, kCoefficient, group, state.coefficient);
    write(call_.state, kPivotGradient, group, state.pivot_gradient);
    if constexpr (Soft) {
      write(call_.state, kPowerScale, group, state.power_scale);
      write(call_.state, kTopShare, group, state.top_share);
    }
  }

  RJM_NOINLINE void write_entropy(const Group& group, const RowSums<V>& sums, const V& moment,
                                  EntropyState<V>& state) const {
    if (call_.stage == Stage::kSums) return write(call_.entropy, 0, group, counted(group, moment));
    const RowEntropy<V> entropy = entropy_of(sums, moment, constants_);
    write(call_.entropy, 0, group, counted(group, entropy.value));
    state = {counted(group, entropy.state.scale), counted(group, entropy.state.mean_below)};
    if (!call_.differentiable_entropy || call_.state == nullptr) return;
    write(call_.state, kEntropyScale, group, state.scale);
    write(call_.state, kMeanBelow, group, state.mean_below);
  }

  RJM_INLINE V sample_weights(const Group& group) const {
    return read(call_.sample_weight, 0, group);
  }

  RJM_INLINE V weights(const Group& group) const {
    const Real* weight = static_cast<const Real*>(call_.weight);
    if (weight == nullptr) return splat<V>(1);
    Real gathered[V::kSize];
    for (int i = 0; i < V::kSize; ++i) gathered[i] = weight[greater<Int>(group.pivot[i], 0)];
    return load_band<N>(gathered);
  }

  RJM_INLINE void write(void* array, int plane, const Group& group, V values) const {
    store_lanes(static_cast<Real*>(array) + plane * rows_ + group.first, values, 0, group.count);
  }

  RJM_NOINLINE void write_sums(const Group& group, const RowSums<V>& sums) const {
    Totals<V> t{};
    for_each_total<Soft>(t, sums.totals, [](V& to, const V& from) { to = from; });
    const V planes[] = {sums.top,     sums.pivot_level, sums.pivot_weight, t.others,
                        t.tail,       t.mass,           t.top_mass,        t.power,
                        t.complement, t.distance,       t.plain_mass,      t.plain_distance};
#pragma GCC unroll 1
    for (int plane = kTop; plane <= kPlainDistance; ++plane) {
      write(call_.sums, plane, group, planes[plane]);
    }
  }

  const Call call_;
  const LossConstants<Vec<Real>> constants_;
  const int64_t rows_;
  const Real inverse_divisor_, grad_output_;
  const bool skips_weightless_;  // rows of sample weight 0 are as good as ignored
  WideSum<Real> loss_{};
};

}  // namespace
}  // namespace rjm
