// The kernel for few classes, for (N, C, H, W) and for any other strides. A thread owns a tile of
// consecutive rows, and each lane owns one row, so nothing is reduced across lanes.
//
// The logits are read once if all classes fit the tile, and otherwise once for each pass.
#pragma once

#include "row_groups.h"
#include "tile_io.h"

namespace rjm {
namespace {

struct TileShape {
  static constexpr int kMostRows = 256, kMostClasses = 512;
  int rows, classes, pitch;

  TileShape(const Call& call, int width) {
    classes = static_cast<int>(lesser<int64_t>(call.classes, kMostClasses));
    // Planes want long runs of rows. Adjacent classes want a tile that stays in the first cache.
    const int budget = call.logit_strides.classes == 1 ? knob("K_TB", 2048) : knob("K_TP", 32768);
    const int64_t wanted = lesser<int64_t>(lesser(kMostRows, budget / classes), row_count(call));
    rows = static_cast<int>((wanted + width - 1) / width * width);
    pitch = rows + width;
  }

  size_t reals() const { return static_cast<size_t>(classes) * static_cast<size_t>(pitch); }
};

// Element types matter only at the tile's edge, so one build of this class serves all of a Real.
template <class Real, bool Soft, bool Capped>
class RowTiles {
  using V = Vec<Real>;
  using Int = typename Simd<Real>::Int;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kMostGroups = TileShape::kMostRows / kWidth;
  // Classes that are summed in Real before the sum moves to double.
  static constexpr int kBlock = 64;

 public:
  static size_t scratch_bytes(const Call& call) {
    return TileShape(call, kWidth).reals() * sizeof(Real) * (call.probabilities != nullptr ? 2 : 1);
  }

  explicit RowTiles(const Share& share)
      : call_(share.call),
        groups_(share),
        shape_(share.call, kWidth),
        begin_(share.begin),
        end_(share.end),
        logits_(static_cast<Real*>(share.scratch)),
        given_(Soft && call_.probabilities != nullptr ? logits_ + shape_.reals() : nullptr),
        resident_(call_.classes == shape_.classes),
        keeps_exps_(!Soft && !Capped && resident_ && call_.stage == Stage::kStep) {}

  double run() {
    for (int64_t first = begin_; first < end_; first += shape_.rows) {
      const int rows = static_cast<int>(lesser<int64_t>(shape_.rows, end_ - first));
      block_ = {first, 0, rows, shape_.classes, shape_.pitch};
      count_ = (rows + kWidth - 1) / kWidth;
      for (int g = 0; g < count_; ++g) {
        group_[g] = groups_.open(first + g * kWidth, lesser(kWidth, rows - g * kWidth));
      }
      if (resident_) fill(true);
      if (call_.stage == Stage::kBackward) {
        for (int g = 0; g < count_; ++g) state_[g] = groups_.saved_state(group_[g]);
      } else {
        find_tops();
        add_up();
        for (int g = 0; g < count_; ++g) state_[g] = groups_.finish(group_[g], sums_[g]);
      }
      if (call_.grad != nullptr) write_gradient();
    }
    return groups_.loss();
  }

 private:
  template <class Action>
  static RJM_INLINE void with_element(DType dtype, Action action) {
    if constexpr (sizeof(Real) == sizeof(float)) {
      if (dtype == DType::kFloat16) return action(Half{});
      if (dtype == DType::kBFloat16) return action(BFloat16{});
    }
    action(Real{});
  }

  void fill(bool with_probabilities) {
    const auto read = [&](const void* tensor, DType dtype, const Strides& strides, Real* tile) {
      with_element(dtype, [&](auto element) {
        gather(call_, static_cast<const decltype(element)*>(tensor), strides, block_, tile);
      });
    };
    read(call_.logits, call_.dtype, call_.logit_strides, logits_);
    if (with_probabilities && given_ != nullptr) {
      read(call_.probabilities, call_.probability_dtype, call_.probability_strides, given_);
    }
  }

  template <class Pass>
  RJM_INLINE void for_each_block(bool with_probabilities, Pass pass) {
    for (int64_t first = 0; first < call_.classes; first += shape_.classes) {
      block_.first_class = first;
      block_.classes = static_cast<int>(lesser<int64_t>(shape_.classes, call_.classes - first));
      if (!resident_) fill(with_probabilities);
      pass(static_cast<Int>(first), block_.classes);
    }
  }

  RJM_INLINE V share_at(int64_t c, V given, const Settings<V>& s) const {
    const Real* weight = static_cast<const Real*>(call_.weight);
    return share_of(given, Math<V>::splat(weight != nullptr ? weight[c] : 1), s);
  }

  void find_tops() {
    const int pitch = shape_.pitch;
    const bool predict = call_.prediction != nullptr;
    Ints<Real> best[kMostGroups];
    for_each_block(false, [&](Int first, int classes) {
      for (int g = 0; g < count_; ++g) {
        const Real* column = logits_ + g * kWidth;
        V peak = first == 0 ? load(column) : sums_[g].top;
        if (predict) {
          if (first == 0) best[g] = Ints<Real>{};
          for (int c = 0; c < classes; ++c) {
            // As torch.argmax: the first NaN, or else the first class at the peak.
            const V value = load(column + c * pitch);
            const Ints<Real> wins = ~(value <= peak) & (peak == peak);
            best[g] = wins ? Ints<Real>{} + (first + c) : best[g];
            peak = wins ? value : peak;
          }
        } else {
          for (int c = 0; c < classes; ++c) peak = larger(peak, load(column + c * pitch));
        }
        sums_[g].top = peak;
      }
    });
    for (int g = 0; g < count_; ++g) {
      sums_[g].top = level_of<Capped>(sums_[g].top, groups_.settings()).value;
      for (int lane = 0; predict && lane < group_[g].count; ++lane) {
        call_.prediction[group_[g].first + lane] = best[g][lane] + call_.class_start;
        if (given_ != nullptr) group_[g].pivot[lane] = best[g][lane];
      }
    }
  }

  void add_up() {
    const Settings<V> s = groups_.settings();
    const int pitch = shape_.pitch;
    const bool long_rows = call_.classes > kBlock, keep = keeps_exps_;
    V pivot_given[kMostGroups];
    for (int g = 0; g < count_; ++g) {
      sums_[g].pivot_level = minus_infinity<V>();
      pivot_given[g] = splat<V>(1);
      if (long_rows) wide_[g] = Totals<WideSum<Real>>{};
    }
    for_each_block(true, [&](Int first, int classes) {
      for (int g = 0; g < count_; ++g) {
        Real* column = logits_ + g * kWidth;
        const Real* given_column = Soft && given_ != nullptr ? given_ + g * kWidth : nullptr;
        const V shift = shift_of(sums_[g].top);
        V pivot_level = sums_[g].pivot_level;
        Ints<Real> until_pivot = group_[g].pivot - first;
        Totals<V> block;
        for (int start = 0; start < classes; start += kBlock) {
          block = Totals<V>{};
          for (int c = start; c < lesser(classes, start + kBlock); ++c, until_pivot -= 1) {
            const Ints<Real> is_pivot = until_pivot == 0;
            const V level = level_of<Capped>(load(column + c * pitch), s).value;
            const V below = shift - level;
            pivot_level = is_pivot ? level : pivot_level;
            if constexpr (Soft) {
              V given{};
              if (given_column != nullptr) {
                given = load(given_column + c * pitch);
                pivot_given[g] = is_pivot ? given : pivot_given[g];
                add_plain_class(block, below, given);
              }
              add_soft_class(block, is_pivot ? -minus_infinity<V>() : below,
                             is_pivot ? V{} : share_at(first + c, given, s), s);
            } else {
              const V exp = exp_of(below, s);
              if (keep) store(column + c * pitch, exp);
              block.others += is_pivot ? V{} : exp;
            }
          }
          if (long_rows) accumulate<Soft, Real>(wide_[g], block);
          sums_[g].totals = block;
        }
        sums_[g].pivot_level = pivot_level;
      }
    });
    for (int g = 0; g < count_; ++g) {
      sums_[g].pivot_weight = groups_.pivot_weight(group_[g], pivot_given[g]);
      if (!long_rows) continue;
      for_each_total<Soft>(sums_[g].totals, wide_[g],
                           [](V& sum, const WideSum<Real>& wide) { sum = wide.narrow(); });
    }
  }

  void write_gradient() {
    const Settings<V> s = groups_.settings();
    const int pitch = shape_.pitch;
    const bool kept = keeps_exps_;
    for_each_block(true, [&](Int first, int classes) {
      for (int g = 0; g < count_; ++g) {
        Real* column = logits_ + g * kWidth;
        const Real* given_column = Soft && given_ != nullptr ? given_ + g * kWidth : nullptr;
        const RowGradient<V> row = groups_.scaled(group_[g], state_[g]);
        const Ints<Real> silent = groups_.silent(group_[g]);
        Ints<Real> until_pivot = group_[g].pivot - first;
        for (int c = 0; c < classes; ++c, until_pivot -= 1) {
          const Level<V> level = level_of<Capped>(load(column + c * pitch), s);
          const V given = given_column != nullptr ? load(given_column + c * pitch) : V{};
          const V share = Soft ? share_at(first + c, given, s) : V{};
          V value = kept ? level.value * row.coefficient
                         : class_gradient<Soft>(row.shift - level.value, share, row, s);
          value = until_pivot == 0 ? row.pivot_gradient : value;
          if constexpr (Capped) value *= level.slope;
          store(column + c * pitch, silent ? V{} : value);
        }
      }
      with_element(call_.dtype, [&](auto element) {
        scatter(call_, static_cast<decltype(element)*>(call_.grad), call_.grad_strides, block_,
                logits_);
      });
    });
  }

  const Call call_;
  RowGroups<Real, Soft> groups_;
  const TileShape shape_;
  const int64_t begin_, end_;
  Real* const logits_;  // becomes the exponentials if those are kept, and then the gradient
  Real* const given_;
  const bool resident_, keeps_exps_;

  TileBlock block_{};
  int count_ = 0;
  Group<Real> group_[kMostGroups];
  RowSums<V> sums_[kMostGroups];
  Totals<WideSum<Real>> wide_[kMostGroups];
  RowState<V> state_[kMostGroups];
};

}  // namespace
}  // namespace rjm
