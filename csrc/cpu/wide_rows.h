// The kernel for long rows whose classes are adjacent in memory. A thread owns whole rows, and its
// lanes run along the classes.
//
// A row comes from memory once. While it is summed, the next row is fetched and searched for its
// peak, and an earlier row's gradient is written, so reading, arithmetic and writing all overlap.
#pragma once

#include "row_groups.h"
#include "row_peak.h"

namespace rjm {
namespace {

inline bool suits_wide_rows(const Call& call) {
  return has_wide_rows(call) && call.logit_strides.classes == 1 &&
         (call.grad == nullptr || call.grad_strides.classes == 1) &&
         (call.probabilities == nullptr || call.probability_strides.classes == 1);
}

template <class T, bool Soft, bool Capped>
class WideRows {
  using Real = RealOf<T>;
  using Part = Vec<Real>;
  static constexpr int kParts = band_parts<Real, Capped>();
  using V = Band<Part, kParts>;  // classes of one row
  using Mask = typename V::Mask;
  using Int = typename Simd<Real>::Int;
  using Groups = RowGroups<Real, 2, Soft>;
  using Rows = typename Groups::V;  // one value for each row of a group
  static constexpr int kBand = V::kSize, kLine = kLineBytes / sizeof(T);
  // Classes that are summed in Real before the sum moves to double.
  static constexpr int64_t kBlock = Soft ? 64 * kLanes<float> : 1024;
  // Classes that are written, and then summed, in one turn. The processor queues about this many
  // stores to memory, and computes while they drain.
  static constexpr int64_t kBurst = lesser<int64_t>(16 * kLine, kBlock);
  static_assert(kBand <= kFewestWideClasses && kLine <= kFewestWideClasses);
  static_assert(kBlock % kBurst == 0 && kBurst % kBand == 0);

 public:
  // Short rows share the once-a-row mathematics.
  static int rows_together(const Call& call) {
    return static_cast<int>(lesser<int64_t>(Rows::kSize, greater<int64_t>(1, 8192 / call.classes)));
  }

  // The single step keeps one exponential a class, if the gradient needs no more and they fit a
  // cache: exp(gap), or for soft targets its square root.
  static size_t scratch_bytes(const Call& call) {
    const bool keep = !Capped && (!Soft || make_constants<Part>(call).square_root) &&
                      call.stage == Stage::kStep && call.entropy_grad_output == nullptr &&
                      call.classes <= 1 << 19;
    return keep ? static_cast<size_t>(rows_together(call) * pitch(call.classes)) * sizeof(Real) : 0;
  }

  explicit WideRows(const Task& task)
      : call_(task.call),
        groups_(task),
        classes_(task.call.classes),
        begin_(task.begin),
        end_(task.end),
        exps_(static_cast<Real*>(task.scratch)),
        stream_(kCanStream && task.streams && classes_ >= 16 * kLine),
        next_task_bytes_(task.next_task_bytes) {}

  double run() {
    const int together = rows_together(call_);
    for (int lane = 0; lane < together; ++lane) pending_[lane].done = pending_[lane].end = 0;
    for (int64_t first = begin_; first < end_; first += together) {
      typename Groups::Group group;
      groups_.open(group, first, static_cast<int>(lesser<int64_t>(together, end_ - first)));
      RowState<Rows> state{};
      if (call_.stage == Stage::kBackward) {
        groups_.restore(group, state);
      } else {
        forward(group, state);
      }
      if (call_.grad != nullptr) queue(group, state);
    }
    for (int lane = 0; lane < together; ++lane) flush(pending_[lane]);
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
    Real* exps;
    int64_t pivot;

    RJM_INLINE bool has_given() const { return real_given != nullptr || given != nullptr; }

    RJM_INLINE V given_at(int64_t c) const {
      return real_given != nullptr ? load_band<kParts>(real_given + c)
                                   : load_band<kParts>(given + c);
    }

    RJM_INLINE void prefetch_given(int64_t c) const {
      real_given != nullptr ? prefetch<kBand>(real_given + c, kPrefetchBytes)
                            : prefetch<kBand>(given + c, kPrefetchBytes);
    }

    RJM_INLINE V share_at(int64_t c, const LossConstants<Part>& s) const {
      const V share = has_given() ? share_of(given_at(c), splat<V>(1), s) : V(s.spread);
      return weight != nullptr ? share * load_band<kParts>(weight + c) : share;
    }

    RJM_INLINE bool has_pivot_at(int64_t c) const { return uint64_t(pivot - c) < kBand; }
    RJM_INLINE Mask pivot_at(int64_t c) const { return lanes() == all(pivot - c); }
  };

  // A row whose gradient is still to be written for the classes [done, end), which are whole bands.
  struct Pending {
    Row row;
    T* grad;
    int64_t done, end;
    RowGradient<Real> factors;
  };

  template <class Sum>
  struct Sums {
    Totals<Sum> totals;
    Sum moment;
  };

  static RJM_INLINE int64_t pitch(int64_t classes) { return (classes + 15) / 16 * 16; }
  static RJM_INLINE Mask lanes() { return lane_numbers<Real, kParts>(); }
  static RJM_INLINE Mask all(int64_t value) { return Ints<Real>{} + static_cast<Int>(value); }

  // Where to load the band that holds class c without leaving the row.
  RJM_INLINE int64_t window(int64_t c) const { return lesser(c, classes_ - kBand); }

  RJM_INLINE const T* logits_of(int64_t row) const {
    return static_cast<const T*>(call_.logits) + row_offset(call_, call_.logit_strides, row);
  }

  RJM_INLINE T* grad_of(int64_t row) const {
    return static_cast<T*>(call_.grad) + row_offset(call_, call_.grad_strides, row);
  }

  RJM_INLINE Row row_of(const typename Groups::Group& group, int lane) const {
    Row row{};
    row.logits = logits_of(group.first + lane);
    row.weight = static_cast<const Real*>(call_.weight);
    row.pivot = group.pivot[lane];
    if (!Capped && exps_ != nullptr) row.exps = exps_ + lane * pitch(classes_);
    if (Soft && call_.probabilities != nullptr) {
      const int64_t offset = row_offset(call_, call_.probability_strides, group.first + lane);
      if (sizeof(T) < sizeof(Real) && call_.probability_dtype == call_.dtype) {
        row.given = static_cast<const T*>(call_.probabilities) + offset;
      } else {
        row.real_given = static_cast<const Real*>(call_.probabilities) + offset;
      }
    }
    return row;
  }

  RJM_INLINE void forward(typename Groups::Group& group, RowState<Rows>& state) {
    const bool probabilities = Soft && call_.probabilities != nullptr;
    const bool predict = call_.prediction != nullptr;
    RowSums<Rows> sums{};
    Rows given = splat<Rows>(1), moments{};
    sums.pivot_level = minus_infinity<Rows>();
    for (int lane = 0; lane < group.count; ++lane) {
      const int64_t index = group.first + lane;
      Row row = row_of(group, lane);
      if (row.pivot == kIgnored && !predict) continue;
      const Peak<Real> peak = index == next_row_ ? next_peak_ : find_peak(row.logits);
      const int64_t best = predict ? first_at_peak(row.logits, peak) : 0;
      bool may_hold_nan = true;
      if (row.pivot != kIgnored) {
        if (probabilities) group.pivot.set(lane, static_cast<Int>(row.pivot = best));
        const Sums<WideSum<Real>> row_sums = add_row(row, index, peak.value, pending_[lane]);
        for_each_total<Soft>(sums.totals, row_sums.totals, [&](Rows& sum, const auto& wide) {
          sum.set(lane, static_cast<Real>(wide.total()));
        });
        if (call_.entropy != nullptr) moments.set(lane, static_cast<Real>(row_sums.moment.total()));
        sums.top.set(lane, peak.value);
        if (row.pivot >= 0) sums.pivot_level.set(lane, load_one(row.logits + row.pivot));
        if (probabilities) {
          given.set(lane, row.given != nullptr ? load_one(row.given + best) : row.real_given[best]);
        }
        may_hold_nan = __builtin_isunordered(sums.totals.others[lane], sums.pivot_level[lane]);
      }
      if (!predict) continue;
      // As torch.argmax: the first NaN, or else the first class at the peak.
      call_.prediction[index] =
          call_.class_start + (may_hold_nan ? first_nan(row.logits, best) : best);
    }
    if constexpr (Capped) {
      sums.top = level_of<true>(sums.top, groups_.constants()).value;
      sums.pivot_level = level_of<true>(sums.pivot_level, groups_.constants()).value;
    }
    if (probabilities) sums.totals.plain_mass += given;
    sums.pivot_weight = groups_.pivot_weights(group, given);
    groups_.finish(group, sums, moments, state);
  }

  RJM_NOINLINE Peak<Real> find_peak(const T* logits) const {
    Peak<Real> peak;
    for (int64_t begin = 0; begin < classes_; begin += kBlock) {
      RunningPeak<T, kParts> block(logits + window(begin));
      for (int64_t c = begin; c < lesser(classes_, begin + kBlock); c += kBand) {
        block.add(logits + window(c));
      }
      peak.add_block(begin, block.value());
    }
    return peak;
  }

  RJM_NOINLINE int64_t first_at_peak(const T* logits, Peak<Real> peak) const {
    return first_where<kParts>(logits, peak.block, lesser(classes_, peak.block + kBlock), 0,
                               [&](V x) RJM_LAMBDA { return x == Math<V>::splat(peak.value); });
  }

  RJM_NOINLINE int64_t first_nan(const T* logits, int64_t otherwise) const {
    return first_where<kParts>(logits, 0, classes_, otherwise,
                               [](V x) RJM_LAMBDA { return ~(x == x); });
  }

  // Sums a row, finds the next one's peak, and writes `earlier`. That shares this row's place for
  // exponentials, so its writing keeps ahead.
  RJM_NOINLINE Sums<WideSum<Real>> add_row(const Row row, int64_t index, Real peak,
                                           Pending& earlier) {
    const LossConstants<Part>& s = groups_.constants();
    const Part shift = shift_of(level_of<Capped>(Math<V>::splat(peak), s).value).part[0];
    const int64_t classes = classes_;
    next_row_ = groups_.next_to_read(index, end_);
    const T* const next = next_row_ < end_ ? logits_of(next_row_) : row.logits;
    const int64_t lead = next_row_ < end_ ? kPrefetchBytes : next_task_bytes_;
    if (call_.grad != nullptr) {
      // A row's ends share their cache lines with other rows, so they are not streamed.
      prefetch<kLine>(grad_of(index), 0);
      prefetch<kBand + kLine>(grad_of(index) + classes - kBand, 0);
    }

    Sums<WideSum<Real>> sums{};
    Peak<Real> next_peak;
    for (int64_t begin = 0; begin < classes; begin += kBlock) {
      Sums<Part> block{};
      RunningPeak<T, kParts> block_peak(next + window(begin));
      for (int64_t c = begin, end = lesser(classes, begin + kBlock); c < end;) {
        const int64_t stop = lesser(end, c + kBurst);
        if (earlier.done < earlier.end) write_until(earlier, stop);
        for (; c < stop; c += kBand) {
          prefetch<kBand>(next + c, lead);
          if (__builtin_expect(c + kBand <= classes && !row.has_pivot_at(c), true)) {
            block_peak.add(next + c);
            add_band(block, row, c, shift, [](V values) RJM_LAMBDA { return values; });
          } else {
            const int64_t at = window(c);
            const Mask unwanted = (lanes() < all(c - at)) | row.pivot_at(at);
            block_peak.add(next + at);
            add_band(block, row, at, shift,
                     [&](V values) RJM_LAMBDA { return choose(unwanted, V{}, values); });
          }
        }
      }
      next_peak.add_block(begin, block_peak.value());
      for_each_total<Soft>(sums.totals, block.totals, [](auto& sum, Part x) { sum.add(x); });
      if (with_moment_) sums.moment.add(block.moment);
    }
    next_peak_ = next_peak;
    return sums;
  }

  // add_soft_class and its kin, for a band's terms and a vector's sums. only(values) zeroes the
  // lanes that are left out.
  template <class Only>
  RJM_INLINE void add_band(Sums<Part>& sums, const Row& row, int64_t c, Part shift,
                           Only only) const {
    const LossConstants<Part>& s = groups_.constants();
    Totals<Part>& t = sums.totals;
    const V below = shift - level_of<Capped>(load_band<kParts>(row.logits + c), s).value;
    V exp, kept;
    if constexpr (Soft) {
      const ExpPair<V> power = Math<V>::exp2_pair(below * -s.q_unit_log2);
      V share = only(row.share_at(c, s));
      if (!row.has_given()) {
        t.top_mass += add_parts(choose(below == V{}, share, V{}));
        share = choose(below == V{}, V{}, share);
      }
      kept = power.exp;
      exp = only(s.square_root ? kept * kept : exp_of(below, s));
      t.mass += add_parts(share);
      add_products(t.power, share, power.exp);
      add_products(t.complement, -share, power.expm1);
      if (s.needs_distance) add_products(t.distance, share, choose(share == V{}, V{}, below));
      if (row.has_given()) row.prefetch_given(c);
      if (row.has_given() && with_nll_) {
        const V given = only(row.given_at(c));
        t.plain_mass += add_parts(given);
        add_products(t.plain_distance, given, choose(given == V{}, V{}, below));
      }
    } else {
      exp = only(kept = exp_of(below, s));
    }
    t.others += add_parts(exp);
    if (Soft ? !row.has_given() : with_moment_) t.tail += add_parts(choose(below == V{}, V{}, exp));
    if (with_moment_) add_products(sums.moment, exp, at_most_finite(below));
    if (!Capped && row.exps != nullptr) store_band(row.exps + c, kept);
  }

  // Writes the ends of each row's gradient, and leaves the middle pending.
  RJM_INLINE void queue(const typename Groups::Group& group, const RowState<Rows>& state) {
    const RowGradient<Rows> rows = groups_.scaled(group, state);
    const auto zeroed = groups_.silent(group);
    for (int lane = 0; lane < group.count; ++lane) {
      T* const grad = grad_of(group.first + lane);
      if (zeroed[lane] != 0) {
        std::memset(grad, 0, static_cast<size_t>(classes_) * sizeof(T));
        continue;
      }
      // Streaming covers whole cache lines only.
      const auto to_line = -reinterpret_cast<uintptr_t>(grad) % kLineBytes / sizeof(T);
      const int64_t head = stream_ ? static_cast<int64_t>(to_line) : 0;
      const int64_t tail = classes_ - (classes_ - head) % greater(kBand, kLine);
      Pending& pending = pending_[lane];
      pending = {row_of(group, lane),
                 grad,
                 head,
                 tail,
                 {rows.shift[lane],
                  rows.coefficient[lane],
                  rows.pivot_gradient[lane],
                  rows.power_scale[lane],
                  rows.ce_weight[lane],
                  rows.top_share[lane],
                  {rows.entropy.scale[lane], rows.entropy.mean_below[lane]}}};
      if (head > 0) write_edge(pending, 0, head);
      if (call_.stage == Stage::kBackward) flush(pending);
      if (tail < classes_) write_edge(pending, tail, classes_);
    }
  }

  RJM_INLINE V gradient_at(const Row& row, const RowGradient<V>& factors, int64_t c) const {
    const LossConstants<Part>& s = groups_.constants();
    const bool kept = !Capped && row.exps != nullptr;
    V values, slope{}, below{};
    if (!kept) {
      prefetch<kBand>(row.logits + c, kPrefetchBytes);
      if (Soft && row.has_given()) row.prefetch_given(c);
      const Level<V> level = level_of<Capped>(load_band<kParts>(row.logits + c), s);
      below = factors.shift - level.value;
      slope = level.slope;
    }
    if constexpr (Soft) {
      // The same exponential as in the sums, so that a kept one has the same bits.
      const V power =
          kept ? load_band<kParts>(row.exps + c) : Math<V>::exp2_pair(below * -s.q_unit_log2).exp;
      const V exp = kept || s.square_root ? power * power : exp_of(below, s);
      values = soft_gradient(exp, power, row.share_at(c, s), factors);
    } else {
      values = (kept ? load_band<kParts>(row.exps + c) : exp_of(below, s)) * factors.coefficient;
    }
    if (__builtin_expect(row.has_pivot_at(c), false)) {
      values = choose(row.pivot_at(c), factors.pivot_gradient, values);
    }
    if (!Soft && !kept && with_entropy_gradient_)
      values = add_entropy_gradient(values, below, factors, s);
    return Capped ? values * slope : values;
  }

  static RJM_INLINE RowGradient<V> in_every_lane(const RowGradient<Real>& row) {
    using M = Math<V>;
    return {M::splat(row.shift),
            M::splat(row.coefficient),
            M::splat(row.pivot_gradient),
            M::splat(row.power_scale),
            M::splat(row.ce_weight),
            M::splat(row.top_share),
            {M::splat(row.entropy.scale), M::splat(row.entropy.mean_below)}};
  }

  // Each class is written once, so `grad` may be the logits: lanes that were read after being
  // overwritten are dropped.
  RJM_NOINLINE void write_edge(const Pending& pending, int64_t begin, int64_t end) const {
    for (int64_t c = begin; c < end; c += kBand) {
      const int64_t at = window(c);
      store_lanes(pending.grad + at, gradient_at(pending.row, in_every_lane(pending.factors), at),
                  static_cast<int>(c - at), static_cast<int>(lesser<int64_t>(end - at, kBand)));
    }
  }

  // Writes the pending bands that start before class `end`.
  RJM_INLINE void write_until(Pending& pending, int64_t end) const {
    const Row row = pending.row;
    const RowGradient<V> factors = in_every_lane(pending.factors);
    T* const grad = pending.grad;
    const bool stream = stream_;
    int64_t c = pending.done;
    for (const int64_t stop = lesser(end, pending.end); c < stop; c += kBand) {
      const V values = gradient_at(row, factors, c);
      if (stream) {
        store_band<true>(grad + c, values);
      } else {
        prefetch<kBand>(grad + c, kPrefetchBytes / 2);
        store_band(grad + c, values);
      }
    }
    pending.done = c;
  }

  RJM_NOINLINE void flush(Pending& pending) const {
    if (pending.done < pending.end) write_until(pending, classes_);
  }

  const Call call_;
  Groups groups_;
  const int64_t classes_, begin_, end_;
  Real* const exps_;
  const bool stream_;
  const int64_t next_task_bytes_;
  const bool with_moment_ = call_.entropy != nullptr;
  const bool with_entropy_gradient_ = call_.entropy_grad_output != nullptr;
  const bool with_nll_ = call_.nll != nullptr || call_.stage == Stage::kSums;
  int64_t next_row_ = -1;  // the row that next_peak_ belongs to
  Peak<Real> next_peak_;
  Pending pending_[Rows::kSize];
};

}  // namespace
}  // namespace rjm
