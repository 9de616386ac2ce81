// The kernel for short rows that follow one another in memory, with one-hot targets. Lanes run
// along the classes, so the logits are never transposed: only the rows' partial maxima and sums
// are, as they are folded.
//
// A row's last vector reaches into the next row. Those lanes are masked when read, and overwritten
// by the next row when the gradient is staged. From there it goes to memory in whole vectors.
#pragma once

#include "few_classes.h"

namespace rjm {
namespace {

// With more classes, the wide rows are faster.
constexpr int64_t kMostShortClasses = 191;

inline bool suits_short_rows(const Call& call) {
  // Forward goes with the single step, so that both give the same bits.
  if (call.stage == Stage::kBackward ? call.entropy_grad_output != nullptr
                                     : call.differentiable_entropy)
    return false;
  return call.classes > kMostFewClasses && call.classes <= kMostShortClasses &&
         has_dense_rows(call);
}

template <class T>
class ShortRows {
  using Groups = RowGroups<float, 2, false>;
  using Group = typename Groups::Group;
  using Rows = typename Groups::V;  // one value for each row of a group
  using V = Band<Floats, 4>;        // the same classes of four rows
  using Mask = typename V::Mask;
  static constexpr int kWidth = kLanes<float>, kRows = Rows::kSize;

 public:
  // Three areas: the exponentials, the staged gradient, and a padded copy of the last logits.
  static size_t scratch_bytes(const Call& call) { return 3 * area(call) * sizeof(float); }

  explicit ShortRows(const Task& task)
      : call_(task.call),
        groups_(task),
        classes_(task.call.classes),
        last_((classes_ - 1) / kWidth * kWidth),
        begin_(task.begin),
        end_(task.end),
        exps_(static_cast<float*>(task.scratch)),
        staged_(exps_ + area(call_)),
        padded_(reinterpret_cast<T*>(staged_ + area(call_))),
        stream_(kCanStream && task.streams) {}

  double run() {
    for (int64_t first = begin_; first < end_; first += kRows) {
      groups_.open(group_, first, static_cast<int>(lesser<int64_t>(kRows, end_ - first)));
      find_logits();
      RowState<Rows> state;
      if (call_.stage == Stage::kBackward) {
        groups_.restore(group_, state);
        drain();
        shift_ = state.shift;
        exponentiate<false>();
        groups_.look_ahead(first + 8 * kRows);
      } else {
        forward(state);
      }
      if (call_.grad != nullptr) stage_gradient(state);
    }
    drain();
    if (stream_) finish_streaming();
    return groups_.loss();
  }

 private:
  // For each four rows of a group, a vector that is folded within its quads.
  struct HalfFolded {
    Floats fours[kRows / 4];

    template <class Combine>
    RJM_INLINE Rows fold(Combine combine) const {
      Rows rows;
      RJM_EACH_PART(2) rows.part[k] = fold_across_quads(fours + k * kQuads, combine);
      return rows;
    }
  };

  static constexpr auto kAdd = [](Floats a, Floats b) RJM_LAMBDA { return a + b; };
  static constexpr auto kLarger = [](Floats a, Floats b) RJM_LAMBDA { return larger(a, b); };

  static size_t area(const Call& call) {
    return static_cast<size_t>(kRows * ((call.classes + kWidth - 1) / kWidth * kWidth) + 16);
  }

  // Four rows' values, each in every lane of its vector.
  template <class Part>
  static RJM_INLINE Band<Part, 4> of_rows(const Band<Part, 2>& values, int row) {
    using Lane = decltype(values[0]);
    const char* const at = reinterpret_cast<const char*>(&values) + row * sizeof(Lane);
    Band<Part, 4> four;
    RJM_EACH_PART(4) four.part[k] = load_bytes<Lane>(at + k * sizeof(Lane)) - Part{};
    return four;
  }

  static RJM_INLINE Ints<float> classes_from(int64_t c) {
    return lane_numbers<float, 1>().part[0] + static_cast<int32_t>(c);
  }

  // Loads run past a group's end, so near the task's end they read a copy.
  RJM_INLINE void find_logits() {
    logits_ = static_cast<const T*>(call_.logits) + group_.first * classes_;
    if ((end_ - group_.first - kRows) * classes_ >= kWidth) return;
    const int64_t count = group_.count * classes_;
    const int64_t reach = (group_.count + 3) / 4 * 4 * classes_ + kWidth;
    std::memcpy(padded_, logits_, static_cast<size_t>(count) * sizeof(T));
    std::memset(padded_ + count, 0, static_cast<size_t>(reach - count) * sizeof(T));
    logits_ = padded_;
  }

  // For each four rows, calls begin(row), visit(c, levels) for each vector of classes from the last
  // to the first, and end(row). Lanes past the last class are masked classes.
  template <class Begin, class Visit, class End>
  RJM_INLINE void for_each_vector(Begin begin, Visit visit, End end) const {
    const int64_t classes = classes_, last = last_;
    const Mask inside = classes_from(last) < static_cast<int32_t>(classes);
    const T* rows = logits_;
    for (int row = 0, count = group_.count; row < count; row += 4, rows += 4 * classes) {
      const auto levels = [&](int64_t c) RJM_LAMBDA {
        V values;
        RJM_EACH_PART(4) values.part[k] = load(rows + k * classes + c);
        return values;
      };
      begin(row);
      visit(last, choose(inside, levels(last), minus_infinity<V>()));
      for (int64_t c = last - kWidth; c >= 0; c -= kWidth) visit(c, levels(c));
      end(row);
    }
  }

  RJM_INLINE void forward(RowState<Rows>& state) {
    T at_pivots[kRows] = {};
    for (int row = 0; row < group_.count; ++row) {
      at_pivots[row] = logits_[row * classes_ + greater(pivot_of(row), 0)];
    }
    RowSums<Rows> sums;
    sums.top = top_ = find_tops();
    shift_ = shift_of(top_);
    drain();
    call_.entropy != nullptr ? exponentiate<true>() : exponentiate<false>();
    groups_.look_ahead(group_.first + 8 * kRows);
    sums.totals.others = others_.fold(kAdd);
    sums.totals.tail = call_.entropy != nullptr ? tails_.fold(kAdd) : Rows{};
    const Rows levels = load_band<2>(at_pivots);
    sums.pivot_level = choose(group_.pivot < Groups::all(0), minus_infinity<Rows>(), levels);
    sums.pivot_weight = groups_.pivot_weights(group_, splat<Rows>(1));
    if (call_.prediction != nullptr) predict(sums.totals.others + sums.pivot_level);
    groups_.finish(group_, sums, call_.entropy != nullptr ? moments_.fold(kAdd) : Rows{}, state);
  }

  RJM_INLINE int32_t pivot_of(int row) const {
    return load_bytes<int32_t>(reinterpret_cast<const char*>(&group_.pivot) + 4 * row);
  }

  RJM_INLINE Rows find_tops() {
    V peak;
    for_each_vector([&](int) RJM_LAMBDA { peak = minus_infinity<V>(); },
                    [&](int64_t, V levels) RJM_LAMBDA { peak = larger(peak, levels); },
                    [&](int row)
                        RJM_LAMBDA { peaks_.fours[row / 4] = fold_within_quads(peak, kLarger); });
    return peaks_.fold(kLarger);
  }

  // Keeps the exponentials, and sums all but the pivots'.
  template <bool WithMoment>
  RJM_NOINLINE void exponentiate() {
    const LossConstants<Floats> s = groups_.constants();
    const T* fetched = static_cast<const T*>(call_.logits) + group_.first * classes_;
    const int64_t lead = kRows * classes_ * int64_t{sizeof(T)} + kPrefetchBytes;
    const int64_t last = last_, classes = classes_;
    float* exps = exps_;
    V shift, others, tail, moment;
    Mask pivot;
    for_each_vector(
        [&](int row) RJM_LAMBDA {
          shift = of_rows(shift_, row);
          pivot = of_rows(group_.pivot, row);
          others = tail = moment = splat<V>(-0.0);  // which the compiler need not add
        },
        [&](int64_t c, V levels) RJM_LAMBDA {
          prefetch<4 * kWidth>(fetched + 4 * (last - c), lead);
          const V below = shift - levels, exp = exp_of(below, s);
          store_band(exps + 4 * c, exp);
          const Mask is_pivot = pivot == classes_from(c);
          others = choose(is_pivot, others, others + exp);
          if (!WithMoment) return;
          tail = choose(is_pivot | (below == V{}), tail, tail + exp);
          moment = choose(is_pivot, moment, fused(exp, at_most_finite(below), moment));
        },
        [&](int row) RJM_LAMBDA {
          others_.fours[row / 4] = fold_within_quads(others, kAdd);
          if (WithMoment) tails_.fours[row / 4] = fold_within_quads(tail, kAdd);
          if (WithMoment) moments_.fours[row / 4] = fold_within_quads(moment, kAdd);
          exps += 4 * (last + kWidth);
          fetched += 4 * classes;
        });
  }

  // As torch.argmax: the first NaN, or else the first class at the top. `tainted` is NaN in every
  // row that holds one.
  RJM_NOINLINE void predict(const Rows& tainted) {
    // Classes are negated, so that the first is the largest.
    V top, best;
    for_each_vector(
        [&](int row) RJM_LAMBDA {
          top = of_rows(top_, row);
          best = splat<V>(-kMostShortClasses);
        },
        [&](int64_t c, V levels) RJM_LAMBDA {
          best = choose(levels == top, V(-__builtin_convertvector(classes_from(c), Floats)), best);
        },
        [&](int row) RJM_LAMBDA { peaks_.fours[row / 4] = fold_within_quads(best, kLarger); });
    float negated[kRows];
    store_band(negated, peaks_.fold(kLarger));
    int64_t* const prediction = call_.prediction + group_.first;
    const int64_t start = call_.class_start;
    for (int row = 0, count = group_.count; row < count; ++row) {
      prediction[row] = start - static_cast<int32_t>(negated[row]);
    }
    for_each_set_lane(~(tainted == tainted), group_.count, [&](int row) {
      for (int64_t c = classes_ - 1; c >= 0; --c) {
        if (__builtin_isnan(load_one(logits_ + row * classes_ + c))) prediction[row] = start + c;
      }
    });
  }

  RJM_INLINE void stage_gradient(const RowState<Rows>& state) {
    const RowGradient<Rows> rows = groups_.scaled(group_, state);
    const int64_t classes = classes_, pitch = last_ + kWidth;
    const int count = group_.count;
    float coefficients[kRows], at_pivots[kRows];
    store_band(coefficients, rows.coefficient);
    store_band(at_pivots, rows.pivot_gradient);
    float* to = staged_;
    const float* exps = exps_;
    for (int row = 0; row < count; row += 4, to += 4 * classes, exps += 4 * pitch) {
      // Last vectors first, and in the order of the rows, as they spill into the next.
      for (int64_t c = pitch - kWidth; c >= 0; c -= kWidth) {
        const V exp = load_band<4>(exps + 4 * c);
        RJM_EACH_PART(4) store(to + k * classes + c, exp.part[k] * coefficients[row + k]);
      }
    }
    to = staged_;
    for (int row = 0; row < count; ++row, to += classes) {
      const int32_t pivot = pivot_of(row);
      *(pivot >= 0 ? to + pivot : at_pivots + row) = at_pivots[row];
    }
    for_each_set_lane(groups_.silent(group_), count, [&](int row) RJM_LAMBDA {
      std::memset(staged_ + row * classes, 0, static_cast<size_t>(classes) * sizeof(float));
    });
    staged_for_ = static_cast<T*>(call_.grad) + group_.first * classes;
    staged_count_ = count * classes;
  }

  // Writes the staged gradient. It waits for the next group, since loads are slow to see a
  // patchwork of recent stores.
  RJM_INLINE void drain() {
    write_adjacent(staged_for_, staged_, staged_count_, stream_);
    staged_count_ = 0;
  }

  const Call call_;
  Groups groups_;
  const int64_t classes_, last_;  // last_ is where a row's last vector starts
  const int64_t begin_, end_;
  float* const exps_;
  float* const staged_;
  T* const padded_;
  const bool stream_;

  Group group_;
  const T* logits_ = nullptr;
  Rows top_, shift_;
  HalfFolded peaks_{}, others_{}, tails_{}, moments_{};
  T* staged_for_ = nullptr;
  int64_t staged_count_ = 0;
};

}  // namespace
}  // namespace rjm
