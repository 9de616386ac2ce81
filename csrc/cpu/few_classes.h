// The kernel for 2 to 16 classes in a dense matrix, with one-hot targets. Each lane owns a row. The
// class count is a template argument, so a vector's worth of rows is transposed in registers.
//
// It adds in the order of the tiles, which take the options that it leaves out, to the same bits.
#pragma once

#include "row_groups.h"
#include "tile_io.h"

namespace rjm {
namespace {

constexpr int kMostFewClasses = 16;

inline bool suits_few_classes(const Call& call) {
  return call.classes >= 2 && call.classes <= kMostFewClasses && has_dense_rows(call) &&
         call.entropy == nullptr && call.entropy_grad_output == nullptr;
}

#define RJM_EACH_CLASS _Pragma("GCC unroll 16") for (int c = 0; c < Classes; ++c)

// A group of rows, one in each lane of a band.
struct FewGroup {
  static constexpr int kParts = band_parts<float, false>();
  using Rows = Band<Floats, kParts>;

  Rows pivot;  // a float constant to compare it with is one load, and an integer three instructions
  RowSums<Rows> sums{};
  Rows::Mask prediction;
  Floats exps[kParts][kMostFewClasses];
};

// The work that depends on the class count. Four rows are `Classes` quads, so each quad of lanes
// takes four rows, and no shuffle crosses from one quad to another.
template <int Classes>
class FewRows {
  using Rows = FewGroup::Rows;
  static constexpr int kStep = Classes * kLanes<float>;

 public:
  // The exponentials are relative to `shift`, or if that is null to the rows' own tops.
  static void sum(const float* logits, const Rows* shift, bool predict,
                  const LossConstants<Floats>& s, FewGroup& group) {
#pragma GCC unroll 1
    for (int part = 0; part < FewGroup::kParts; ++part, logits += kStep) {
      Floats quads[Classes], levels[Classes];
      prefetch<kStep>(logits, kPrefetchBytes);
      RJM_EACH_CLASS quads[c] = load_quads(logits + 4 * c, 4 * Classes);
      transpose<4, Classes>(quads, levels, AllLanes<Classes>{});

      Floats top = levels[0];
      if (predict) {
        Ints<float> best{};
        RJM_EACH_CLASS {
          // As torch.argmax: the first NaN, or else the first class at the top.
          const Ints<float> wins = ~(levels[c] <= top) & (top == top);
          best = wins ? c : best;
          top = wins ? levels[c] : top;
        }
        group.prediction.part[part] = best;
      } else {
        RJM_EACH_CLASS if (c > 0) top = larger(top, levels[c]);
      }
      Floats others{}, pivot_level = minus_infinity<Floats>();
      exponentiate<0>(levels, shift != nullptr ? shift->part[part] : shift_of(top), s,
                      [&, pivot = group.pivot.part[part]](int c, Floats exp) RJM_LAMBDA {
                        const Ints<float> is_pivot = pivot == static_cast<float>(c);
                        group.exps[part][c] = exp;
                        others += bit_cast<Floats>(bit_cast<Ints<float>>(exp) & ~is_pivot);
                        pivot_level = is_pivot ? levels[c] : pivot_level;
                      });
      group.sums.top.part[part] = top;
      group.sums.pivot_level.part[part] = pivot_level;
      group.sums.totals.others.part[part] = others;
    }
  }

  static void gradient(const FewGroup& group, const Rows& coefficient, const Rows& pivot_gradient,
                       const Rows::Mask& silent, float* grad) {
#pragma GCC unroll 1
    for (int part = 0; part < FewGroup::kParts; ++part, grad += kStep) {
      Floats values[Classes], quads[Classes];
      RJM_EACH_CLASS {
        const Floats other = group.exps[part][c] * coefficient.part[part];
        const Floats value =
            group.pivot.part[part] == static_cast<float>(c) ? pivot_gradient.part[part] : other;
        values[c] = bit_cast<Floats>(bit_cast<Ints<float>>(value) & ~silent.part[part]);
      }
      transpose<Classes, 4>(values, quads, AllLanes<Classes>{});
      RJM_EACH_CLASS store_quads(grad + 4 * c, 4 * Classes, quads[c]);
    }
  }

 private:
  // Calls visit(c, exp) for the classes from `First` on, which it takes a band at a time.
  template <int First, class Visit>
  static RJM_INLINE void exponentiate(const Floats* levels, Floats shift,
                                      const LossConstants<Floats>& s, Visit visit) {
    constexpr int count = lesser(4, Classes - First);
    Band<Floats, count> below;
    RJM_EACH_PART(count) below.part[k] = shift - levels[First + k];
    const Band<Floats, count> exp = exp_of(below, s);
    RJM_EACH_PART(count) visit(First + k, exp.part[k]);
    if constexpr (First + count < Classes) exponentiate<First + count>(levels, shift, s, visit);
  }
};

struct FewRowsFunctions {
  decltype(&FewRows<2>::sum) sum;
  decltype(&FewRows<2>::gradient) gradient;
};

template <int... More>
FewRowsFunctions few_rows_for(int64_t classes, LaneList<More...>) {
  static constexpr FewRowsFunctions all[] = {
      {FewRows<2 + More>::sum, FewRows<2 + More>::gradient}...};
  return all[classes - 2];
}

// Element types matter only at its edges, so one build of this class serves all three.
class FewClasses {
  static constexpr int kParts = FewGroup::kParts;
  using Groups = RowGroups<float, kParts, false>;
  using Rows = Groups::V;
  static constexpr int kRows = Rows::kSize;

 public:
  static size_t scratch_bytes(const Call&) { return 0; }

  explicit FewClasses(const Task& task)
      : call_(task.call),
        groups_(task),
        functions_(few_rows_for(task.call.classes, AllLanes<kMostFewClasses - 1>{})),
        classes_(task.call.classes),
        begin_(task.begin),
        end_(task.end),
        stream_(kCanStream && task.streams) {}

  double run() {
    const bool backward = call_.stage == Stage::kBackward;
    for (int64_t first = begin_; first < end_; first += kRows) {
      groups_.open(group_, first, static_cast<int>(lesser<int64_t>(kRows, end_ - first)));
      groups_.look_ahead(first + 16 * kRows);
      if (backward) groups_.restore(group_, state_);
      exponentiate(backward);
      drain();
      if (!backward) {
        few_.sums.pivot_weight = groups_.pivot_weights(group_, splat<Rows>(1));
        groups_.finish(group_, few_.sums, no_moment_, state_);
      }
      if (call_.grad != nullptr) stage_gradient();
    }
    drain();
    if (stream_) finish_streaming();
    return groups_.loss();
  }

 private:
  // The group's logits as floats, padded to a whole group.
  RJM_INLINE const float* find_logits() {
    const float* logits = widened_;
    const int64_t count = group_.count * classes_, whole = kRows * classes_;
    with_element<float>(call_.dtype, [&](auto element) RJM_LAMBDA {
      const auto* from =
          static_cast<const decltype(element)*>(call_.logits) + group_.first * classes_;
      if (sizeof element == sizeof(float) && count == whole) {
        logits = reinterpret_cast<const float*>(from);
        return;
      }
      for (int64_t c = 0; c < whole; c += kRows) {
        const int rest = static_cast<int>(lesser<int64_t>(kRows, count - c));
        prefetch<kRows>(from + c, kPrefetchBytes);
        store_band(widened_ + c, rest > 0 ? load_lanes<kParts>(from + c, rest) : Rows{});
      }
    });
    return logits;
  }

  RJM_INLINE void exponentiate(bool backward) {
    const float* const logits = find_logits();
    const bool predict = !backward && call_.prediction != nullptr;
    few_.pivot = group_.pivot.each_part(
        [](Ints<float> pivot) RJM_LAMBDA { return __builtin_convertvector(pivot, Floats); });
    functions_.sum(logits, backward ? &state_.shift : nullptr, predict, groups_.constants(), few_);
    for (int lane = 0; predict && lane < group_.count; ++lane) {
      call_.prediction[group_.first + lane] = call_.class_start + few_.prediction[lane];
    }
  }

  RJM_INLINE void stage_gradient() {
    const RowGradient<Rows> rows = groups_.scaled(group_, state_);
    const Rows coefficient = rows.coefficient, pivot_gradient = rows.pivot_gradient;
    functions_.gradient(few_, coefficient, pivot_gradient, groups_.silent(group_), staged_);
    staged_at_ = group_.first * classes_;
    staged_count_ = group_.count * classes_;
  }

  // It waits for the next group, since loads are slow to see a patchwork of recent stores.
  RJM_INLINE void drain() {
    if (staged_count_ == 0) return;
    with_element<float>(call_.dtype, [&](auto element) RJM_LAMBDA {
      write_adjacent(static_cast<decltype(element)*>(call_.grad) + staged_at_, staged_,
                     staged_count_, stream_);
    });
    staged_count_ = 0;
  }

  const Call call_;
  Groups groups_;
  const FewRowsFunctions functions_;
  const int64_t classes_, begin_, end_;
  const bool stream_;

  Groups::Group group_;
  FewGroup few_;
  RowState<Rows> state_{};
  const Rows no_moment_{};
  alignas(kLineBytes) float widened_[kRows * kMostFewClasses], staged_[kRows * kMostFewClasses];
  int64_t staged_at_ = 0, staged_count_ = 0;
};

}  // namespace
}  // namespace rjm
