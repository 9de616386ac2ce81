// The kernel for rows whose classes are adjacent in memory. A thread owns whole rows, and its
// lanes run along the classes.
//
// A row comes from memory once: it is prefetched while the one before it is summed, and the
// passes for its maximum, its sums and its gradient then find it in cache.
#pragma once

#include "row_groups.h"

namespace rjm {
namespace {

// Every load is a whole vector inside the row, so a row must hold one.
constexpr int64_t kFewestWideClasses = 48;
extern "C" char* getenv(const char*);
inline int knob(const char* n, int d) { const char* v = getenv(n); int r = 0; if (!v) return d; while (*v) r = r * 10 + *v++ - '0'; return r; }

inline bool suits_wide_rows(const Call& call) {
  return call.classes >= knob("K_MIN", kFewestWideClasses) && call.logit_strides.classes == 1 &&
         (call.grad == nullptr || call.grad_strides.classes == 1) &&
         (call.probabilities == nullptr || call.probability_strides.classes == 1);
}

template <class T, bool Soft, bool Capped>
class WideRows {
  using Real = RealOf<T>;
  using V = Vec<Real>;
  using Int = typename Simd<Real>::Int;
  static constexpr int kWidth = kLanes<Real>;
  // Classes that are summed in Real before the sum moves to double.
  static constexpr int64_t kBlock = 128 * kWidth;
  static constexpr int kLine = 64 / sizeof(T);

 public:
  // Short rows go through each pass together, so that they share the once-a-row mathematics.
  static int rows_together(const Call& call) {
    return static_cast<int>(lesser<int64_t>(kWidth, greater<int64_t>(1, knob("K_TOG", 8192) / call.classes)));
  }

  // The single step keeps its exponentials, if that is all that the gradient needs.
  static size_t scratch_bytes(const Call& call) {
    const bool keep = !Soft && !Capped && call.stage == Stage::kStep && call.classes <= knob("K_KEEP", 1 << 18);
    return keep ? static_cast<size_t>(rows_together(call) * call.classes) * sizeof(Real) : 0;
  }

  explicit WideRows(const Share& share)
      : call_(share.call),
        groups_(share),
        classes_(share.call.classes),
        begin_(share.begin),
        end_(share.end),
        exps_(static_cast<Real*>(share.scratch)),
        stream_(kCanStream && knob("K_STREAM", 1) && share.call.grad != share.call.logits), prefetch_(knob("K_PF", 1)) {}

  double run() {
    const int together = rows_together(call_);
    for (int64_t first = begin_; first < end_; first += together) {
      Group<Real> group = groups_.open(first, int(lesser<int64_t>(together, end_ - first)));
      const RowState<V> state =
          call_.stage == Stage::kBackward ? groups_.saved_state(group) : forward(group);
      if (call_.grad != nullptr) backward(group, state);
    }
    if (stream_) finish_streaming();
    return groups_.loss();
  }

 private:
  // One row's inputs.
  struct Row {
    const T* logits;
    const Real* weight;
    const Real* real_given;  // at most one of these two is set
    const T* given;

    RJM_INLINE V given_at(int64_t c) const {
      return real_given != nullptr ? load(real_given + c) : given != nullptr ? load(given + c) : V{};
    }

    RJM_INLINE V share_at(int64_t c, V given_here, const Settings<V>& s) const {
      return share_of(given_here, weight != nullptr ? load(weight + c) : splat<V>(1), s);
    }
  };

  RJM_INLINE const T* logits_of(int64_t row) const {
    return static_cast<const T*>(call_.logits) + row_offset(call_, call_.logit_strides, row);
  }

  RJM_INLINE Row row_at(int64_t index) const {
    Row row{logits_of(index), static_cast<const Real*>(call_.weight), nullptr, nullptr};
    if (Soft && call_.probabilities != nullptr) {
      const int64_t offset = row_offset(call_, call_.probability_strides, index);
      if (sizeof(T) < sizeof(Real) && call_.probability_dtype == call_.dtype) {
        row.given = static_cast<const T*>(call_.probabilities) + offset;
      } else {
        row.real_given = static_cast<const Real*>(call_.probabilities) + offset;
      }
    }
    return row;
  }

  // Where to load the vector that holds class c without leaving the row.
  RJM_INLINE int64_t window(int64_t c) const { return lesser(c, classes_ - kWidth); }

  RJM_INLINE Real* exps_of(int lane) const {
    return Soft || Capped || exps_ == nullptr ? nullptr : exps_ + lane * classes_;
  }

  RJM_INLINE RowState<V> forward(Group<Real>& group) {
    const Settings<V>& s = groups_.settings();
    const bool probabilities = Soft && call_.probabilities != nullptr;
    RowSums<V> sums{};
    V given = splat<V>(1);
    sums.pivot_level = minus_infinity<V>();
    for (int lane = 0; lane < group.count; ++lane) {
      const int64_t index = group.first + lane;
      if (group.pivot[lane] == kIgnored && call_.prediction == nullptr) continue;
      const Row row = row_at(index);
      const Real peak = maximum(row.logits);
      if (call_.prediction != nullptr) {
        const int64_t best = first_best(row.logits, peak);
        call_.prediction[index] = best + call_.class_start;
        if (probabilities) group.pivot[lane] = static_cast<Int>(best);
      }
      const int64_t pivot = group.pivot[lane];
      if (pivot == kIgnored) continue;

      const V top = level_of<Capped>(Math<V>::splat(peak), s).value;
      const T* next = logits_of(lesser(index + 1, end_ - 1));
      Totals<WideSum<Real>> totals{};
      if (pivot > 0) add_classes(totals, row, next, 0, pivot, shift_of(top), exps_of(lane));
      add_classes(totals, row, next, pivot + 1, classes_, shift_of(top), exps_of(lane));
      for_each_total<Soft>(sums.totals, totals, [&](V& sum, const WideSum<Real>& wide) {
        sum[lane] = static_cast<Real>(wide.total());
      });
      sums.top[lane] = top[0];
      if (pivot >= 0) {
        const int64_t at = window(pivot);
        sums.pivot_level[lane] = level_of<Capped>(load(row.logits + at), s).value[pivot - at];
        if (probabilities) given[lane] = row.given_at(at)[pivot - at];
      }
    }
    if (probabilities) sums.totals.plain_mass += given;
    sums.pivot_weight = groups_.pivot_weight(group, given);
    return groups_.finish(group, sums);
  }

  RJM_INLINE Real maximum(const T* logits) const {
    V best[4];
    for (V& part : best) part = load(logits + classes_ - kWidth);
    int64_t c = 0;
    for (; c + 4 * kWidth <= classes_; c += 4 * kWidth) {
      for (int k = 0; k < 4; ++k) best[k] = larger(best[k], load(logits + c + k * kWidth));
    }
    for (; c + kWidth <= classes_; c += kWidth) best[0] = larger(best[0], load(logits + c));
    const V all = larger(larger(best[0], best[1]), larger(best[2], best[3]));
    Real peak = all[0];
    for (int lane = 1; lane < kWidth; ++lane) peak = greater<Real>(peak, all[lane]);
    return peak;
  }

  // As torch.argmax: the first NaN, or else the first class at the peak.
  int64_t first_best(const T* logits, Real peak) const {
    constexpr Int kNone = INT32_MAX;
    Ints<Real> first_peak = Ints<Real>{} + kNone, first_nan = first_peak;
    for (int64_t c = classes_ - kWidth;; c = greater<int64_t>(0, c - kWidth)) {
      const V values = load(logits + c);
      const Ints<Real> numbers = lane_numbers<Real>() + static_cast<Int>(c);
      first_peak = values == peak ? numbers : first_peak;
      first_nan = values == values ? first_nan : numbers;
      if (c == 0) break;
    }
    Int at_peak = kNone, at_nan = kNone;
    for (int lane = 0; lane < kWidth; ++lane) {
      at_peak = lesser<Int>(at_peak, first_peak[lane]);
      at_nan = lesser<Int>(at_nan, first_nan[lane]);
    }
    return at_nan != kNone ? at_nan : at_peak;
  }

  // Adds classes [begin, end) to the totals.
  void add_classes(Totals<WideSum<Real>>& totals, const Row row, const T* next, int64_t begin,
                   int64_t end, V shift, Real* exps) const {
    const Settings<V> s = groups_.settings();
    const bool probabilities = row.given != nullptr || row.real_given != nullptr;
    const auto add = [&](Totals<V>& block, int64_t c, auto only) __attribute__((always_inline)) {
      const V below = shift - level_of<Capped>(load(row.logits + c), s).value;
      if constexpr (Soft) {
        const V given = row.given_at(c), kept = only(below, -minus_infinity<V>());
        add_soft_class(block, kept, only(row.share_at(c, given, s), V{}), s);
        if (probabilities) add_plain_class(block, kept, only(given, V{}));
      } else {
        const V exp = exp_of(below, s);
        if (exps != nullptr) store(exps + c, exp);
        block.others += only(exp, V{});
      }
    };
    const auto all = [](V values, V) { return values; };

    for (int64_t c = begin; c < end;) {
      const int64_t stop = lesser(end, c + kBlock);
      Totals<V> block{};
      for (; c + kLine <= stop; c += kLine) {
        __builtin_prefetch(next + c, 0, 2);
#pragma GCC unroll 4
        for (int k = 0; k < kLine; k += kWidth) add(block, c + k, all);
      }
      for (; c + kWidth <= stop; c += kWidth) add(block, c, all);
      if (c < stop) {
        const int64_t at = window(c);
        const Ints<Real> lanes = lane_numbers<Real>();
        const Ints<Real> wanted = (lanes >= Int(c - at)) & (lanes < Int(stop - at));
        add(block, at, [&](V values, V rest) { return wanted ? values : rest; });
        c = stop;
      }
      accumulate<Soft, Real>(totals, block);
    }
  }

  RJM_INLINE void backward(const Group<Real>& group, const RowState<V>& state) const {
    const RowGradient<V> rows = groups_.scaled(group, state);
    const Ints<Real> silent = groups_.silent(group);
    for (int lane = 0; lane < group.count; ++lane) {
      const int64_t index = group.first + lane;
      T* grad = static_cast<T*>(call_.grad) + row_offset(call_, call_.grad_strides, index);
      if (silent[lane]) {
        std::memset(grad, 0, static_cast<size_t>(classes_) * sizeof(T));
        continue;
      }
      const auto pick = [&](V values) { return Math<V>::splat(values[lane]); };
      const RowGradient<V> factors{pick(rows.shift), pick(rows.coefficient),
                                   pick(rows.pivot_gradient), pick(rows.power_scale),
                                   pick(rows.ce_weight)};
      write_gradient(row_at(index), factors, group.pivot[lane], exps_of(lane), grad);
    }
  }

  void write_gradient(const Row row, const RowGradient<V> factors, int64_t pivot, const Real* exps,
                      T* grad) const {
    const Settings<V> s = groups_.settings();
    // In place, the pivot's logit is gone by the time that its gradient is written.
    V at_pivot = factors.pivot_gradient;
    if (Capped && pivot >= 0) at_pivot *= level_of<true>(load_some(row.logits + pivot, 1), s).slope;

    if (exps != nullptr) {
      write_row(grad, [=](int64_t c) { return load(exps + c) * factors.coefficient; });
    } else {
      write_row(grad, [&](int64_t c) __attribute__((always_inline)) {
        const Level<V> level = level_of<Capped>(load(row.logits + c), s);
        const V share = Soft ? row.share_at(c, row.given_at(c), s) : V{};
        const V value = class_gradient<Soft>(factors.shift - level.value, share, factors, s);
        return Capped ? value * level.slope : value;
      });
    }
    if (pivot >= 0) store_some(grad + pivot, at_pivot, 1);
  }

  // Aligned vectors, between two that overlap them. Those two are computed first, as `grad` may
  // be the logits.
  template <class Compute>
  RJM_INLINE void write_row(T* grad, Compute compute) const {
    const int64_t last = classes_ - kWidth;
    const V head = compute(0), tail = compute(last);
    int64_t c = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(grad) / sizeof(T) % kWidth);
    if (stream_) {
#pragma GCC unroll 2
      for (; c <= last; c += kWidth) stream_bytes(grad + c, Element<T>::pack(compute(c)));
    } else {
#pragma GCC unroll 2
      for (; c <= last; c += kWidth) store(grad + c, compute(c));
    }
    store(grad, head);
    store(grad + last, tail);
  }

  const Call call_;
  RowGroups<Real, Soft> groups_;
  const int64_t classes_, begin_, end_;
  Real* const exps_;
  const bool stream_;
  const int prefetch_;
};

}  // namespace
}  // namespace rjm
