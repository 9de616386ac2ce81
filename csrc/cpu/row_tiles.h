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
  static constexpr int kMostRows = kMostTileRows, kMostClasses = 512;
  int rows, classes;
  int64_t pitch;

  TileShape(const Call& call, int width, int band) {
    classes = static_cast<int>(lesser<int64_t>(call.classes, kMostClasses));
    // Planes want long runs of rows. Adjacent classes want a tile that stays in the first cache.
    const int reals = call.logit_strides.classes == 1 ? 2048 : 32768;
    const int64_t wanted = lesser<int64_t>(lesser(kMostRows, reals / classes), row_count(call));
    rows = static_cast<int>((wanted + band - 1) / band * band);
    pitch = rows + width;
  }

  // With padding before class 0, where the negative stand-ins for a pivot point.
  size_t reals() const { return static_cast<size_t>((classes - kIgnored) * pitch); }
};

// Fetches a tensor's next tile, a little at each class of each band of this one.
class Lookahead {
 public:
  Lookahead(const Call& call, const void* tensor, const Strides& strides, int64_t row, int band) {
    const int64_t size = element_bytes(call.dtype);
    start_ = reinterpret_cast<uintptr_t>(tensor) + uintptr_t(row_offset(call, strides, row) * size);
    per_row_ = static_cast<uintptr_t>(strides.inner * size);
    per_class_ = static_cast<uintptr_t>((strides.classes == 1 ? band : strides.classes) * size);
  }

  template <int Bytes>
  RJM_INLINE void fetch(int row, int c) const {
    const uintptr_t address = start_ + uintptr_t(row) * per_row_ + uintptr_t(c) * per_class_;
    for (int line = 0; line < Bytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + uintptr_t(line)), 0, 2);
    }
  }

 private:
  uintptr_t start_, per_row_, per_class_;
};

// Element types matter only at the tile's edge, so one build of this class serves all of a Real.
template <class Real, bool Soft, bool Capped>
class RowTiles {
  static constexpr int kParts = band_parts<Real, Soft || Capped>();
  using Groups = RowGroups<Real, kParts, Soft>;
  using V = typename Groups::V;
  using Mask = typename V::Mask;
  using Int = typename Simd<Real>::Int;
  using Wide = WideBandSum<Real, kParts>;
  static constexpr int kWidth = kLanes<Real>, kBand = V::kSize;
  static constexpr int kMostGroups = TileShape::kMostRows / kBand;
  static constexpr bool kPlain = !Soft && !Capped;
  // Classes that are summed in Real before the sum moves to double.
  static constexpr int kBlock = 64;

 public:
  static size_t scratch_bytes(const Call& call) {
    return TileShape(call, kWidth, kBand).reals() * sizeof(Real) *
           (call.probabilities != nullptr ? 2 : 1);
  }

  explicit RowTiles(const Task& task)
      : call_(task.call),
        groups_(task),
        shape_(task.call, kWidth, kBand),
        begin_(task.begin),
        end_(task.end),
        logits_(static_cast<Real*>(task.scratch) - kIgnored * shape_.pitch),
        given_(Soft && call_.probabilities != nullptr ? logits_ + shape_.reals() : nullptr),
        resident_(call_.classes == shape_.classes),
        lifts_pivots_(kPlain && resident_ && call_.entropy_grad_output == nullptr),
        stream_(kCanStream && task.streams && call_.grad_strides.inner == 1) {
    // Lanes past the last row are computed and dropped, so they need some value.
    std::memset(task.scratch, 0, scratch_bytes(call_));
  }

  double run() {
    for (int64_t first = begin_; first < end_; first += shape_.rows) {
      const int rows = static_cast<int>(lesser<int64_t>(shape_.rows, end_ - first));
      block_ = {first, 0, rows, shape_.classes, shape_.pitch};
      count_ = (rows + kBand - 1) / kBand;
      for (int g = 0; g < count_; ++g) {
        groups_.open(group_[g], first + g * kBand, lesser(kBand, rows - g * kBand));
      }
      if (resident_) fill(true);
      if (call_.stage == Stage::kBackward) {
        for (int g = 0; g < count_; ++g) groups_.restore(group_[g], state_[g]);
      } else {
        find_tops();
        add_up();
      }
      if (call_.grad != nullptr) write_gradient();
    }
    if (stream_) finish_streaming();
    return groups_.loss();
  }

 private:
  static RJM_INLINE V band_at(const Real* at) { return load_band<kParts>(at); }

  void fill(bool with_probabilities) {
    const auto read = [&](const void* tensor, DType dtype, const Strides& strides, Real* tile) {
      with_element<Real>(dtype, [&](auto element) {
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

  RJM_INLINE V weight_of(int64_t c) const {
    return Math<V>::splat(call_.weight != nullptr ? static_cast<const Real*>(call_.weight)[c] : 1);
  }

  RJM_NOINLINE void find_tops() {
    const int64_t pitch = shape_.pitch;
    const bool predict = call_.prediction != nullptr;
    Mask best[kMostGroups];
    for_each_block(false, [&](Int first, int classes) RJM_LAMBDA {
      for (int g = 0; g < count_; ++g) {
        const Real* at = logits_ + g * kBand;
        V peak = first == 0 ? band_at(at) : sums_[g].top;
        if (predict) {
          Mask winner = first == 0 ? Mask{} : best[g];
          for (int c = 0; c < classes; ++c, at += pitch) {
            // As torch.argmax: the first NaN, or else the first class at the peak.
            const V value = band_at(at);
            const Mask wins = ~(value <= peak) & (peak == peak);
            winner = choose(wins, Groups::all(first + c), winner);
            peak = choose(wins, value, peak);
          }
          best[g] = winner;
        } else {
          for (int c = 0; c < classes; ++c, at += pitch) peak = larger(peak, band_at(at));
        }
        sums_[g].top = peak;
      }
    });
    for (int g = 0; g < count_; ++g) {
      sums_[g].top = level_of<Capped>(sums_[g].top, groups_.constants()).value;
      if (!predict) continue;
      for (int lane = 0; lane < group_[g].count; ++lane) {
        call_.prediction[group_[g].first + lane] = best[g][lane] + call_.class_start;
      }
      if (given_ != nullptr)
        group_[g].pivot = choose(group_[g].pivot < Mask{}, group_[g].pivot, best[g]);
    }
  }

  RJM_NOINLINE void add_up() {
    const bool long_rows = call_.classes > kBlock;
    for (int g = 0; g < count_; ++g) {
      sums_[g].pivot_level = minus_infinity<V>();
      pivot_given_[g] = splat<V>(1);
      if (with_moment_) moment_[g] = Wide{};
      if (long_rows) wide_[g] = Totals<Wide>{};
      if (kPlain && lifts_pivots_) {
        Int pivots[kBand];
        std::memcpy(pivots, &group_[g].pivot, sizeof pivots);
        for (int lane = 0; lane < kBand; ++lane) {
          pivot_offsets_[g * kBand + lane] = int32_t(pivots[lane]) * int32_t(shape_.pitch);
        }
        Real* levels = lifted_ + g * kBand;
        for_each_pivot(g, [&](int lane, Real& at) RJM_LAMBDA {
          levels[lane] = at;
          at = -Real(__builtin_huge_val());
        });
      }
    }
    const int64_t next = lesser(block_.first_row + block_.rows, end_ - 1);
    const Lookahead logits(call_, call_.logits, call_.logit_strides, next, kBand);
    const Lookahead grad =
        call_.grad == nullptr || stream_
            ? logits
            : Lookahead(call_, call_.grad, call_.grad_strides, block_.first_row, kBand);
    for_each_block(true, [&](Int first, int classes) RJM_LAMBDA {
      for (int g = 0; g < count_; ++g) {
        groups_.look_ahead(next + g * kBand);
        for (int c = 0; c < classes; c += kBlock) {
          if (kPlain && lifts_pivots_) {
            add_lifted(g, c, lesser(classes, c + kBlock), logits, grad);
          } else {
            add_block(g, first, c, lesser(classes, c + kBlock), logits, grad);
          }
          if (!long_rows) continue;
          for_each_total<Soft>(wide_[g], sums_[g].totals,
                               [](Wide& sum, const V& x) { sum.add(x); });
        }
      }
    });
    for (int g = 0; g < count_; ++g) {
      if (long_rows) {
        for_each_total<Soft>(sums_[g].totals, wide_[g], [](V& sum, Wide& x) { sum = x.narrow(); });
      }
      if (kPlain && lifts_pivots_) {
        const V levels = band_at(lifted_ + g * kBand);
        sums_[g].pivot_level = choose(group_[g].pivot < Mask{}, minus_infinity<V>(), levels);
      }
      sums_[g].pivot_weight = groups_.pivot_weights(group_[g], pivot_given_[g]);
      groups_.finish(group_[g], sums_[g], with_moment_ ? moment_[g].narrow() : V{}, state_[g]);
    }
  }

  // Sets a group's totals to those of the tile's classes [begin, end).
  RJM_NOINLINE void add_block(int g, Int first, int begin, int end, const Lookahead next_logits,
                              const Lookahead grad) {
    const LossConstants<Vec<Real>>& s = groups_.constants();
    const int64_t pitch = shape_.pitch;
    const V shift = shift_of(sums_[g].top);
    const Mask pivot = group_[g].pivot;
    Totals<V> totals{};
    V pivot_level = sums_[g].pivot_level, moment{};
    Real* at = logits_ + begin * pitch + g * kBand;
    for (int c = begin; c < end; ++c, at += pitch) {
      next_logits.template fetch<sizeof(V)>(g * kBand, c);
      grad.template fetch<sizeof(V)>(g * kBand, c);
      const V level = level_of<Capped>(band_at(at), s).value, below = shift - level;
      const Mask is_pivot = pivot == Groups::all(first + c);
      pivot_level = choose(is_pivot, level, pivot_level);
      if constexpr (Soft) {
        V given{};
        if (given_ != nullptr) {
          given = band_at(given_ + (at - logits_));
          pivot_given_[g] = choose(is_pivot, given, pivot_given_[g]);
          add_plain_class(totals, below, given);
        }
        const V rest = choose(is_pivot, -minus_infinity<V>(), below);
        V share = choose(is_pivot, V{}, share_of(given, weight_of(first + c), s));
        if (given_ == nullptr) share = set_top_aside(totals, rest, share);
        const V exp = add_soft_class(totals, rest, share, s);
        if (given_ == nullptr) add_to_tail(totals, exp, rest);
        if (with_moment_) moment = add_to_moment(moment, exp, rest);
      } else {
        const V exp = choose(is_pivot, V{}, exp_of(below, s));
        totals.others += exp;
        if (!with_moment_) continue;
        moment = add_to_moment(moment, exp, below);
        add_to_tail(totals, exp, below);
      }
    }
    for_each_total<Soft>(sums_[g].totals, totals, [](V& to, V& from) RJM_LAMBDA { to = from; });
    sums_[g].pivot_level = pivot_level;
    if (with_moment_) moment_[g].add(moment);
  }

  // The same where the pivots are lifted. It leaves the exponentials in the tile.
  RJM_INLINE void add_lifted(int g, int begin, int end, const Lookahead& next_logits,
                             const Lookahead& grad) {
    const Vec<Real> unit_log2 = groups_.constants().unit_log2;
    const int64_t pitch = shape_.pitch;
    const V shift = shift_of(sums_[g].top);
    const bool with_moment = with_moment_;
    Totals<V> totals{};
    V moment{};
    Real* at = logits_ + begin * pitch + g * kBand;
    for (int c = begin; c < end; ++c, at += pitch) {
      next_logits.template fetch<sizeof(V)>(g * kBand, c);
      grad.template fetch<sizeof(V)>(g * kBand, c);
      const V below = shift - band_at(at), exp = Math<V>::exp2(below * -unit_log2);
      if (with_moment) {
        moment = add_to_moment(moment, exp, below);
        add_to_tail(totals, exp, below);
      }
      totals.others += exp;
      store_band(at, exp);
    }
    for_each_total<false>(sums_[g].totals, totals, [](V& to, V& from) RJM_LAMBDA { to = from; });
    if (with_moment) moment_[g].add(moment);
  }

  RJM_NOINLINE void write_gradient() {
    for_each_block(true, [&](Int first, int classes) RJM_LAMBDA {
      for (int g = 0; g < count_; ++g) group_gradient(g, first, classes);
      with_element<Real>(call_.dtype, [&](auto element) {
        scatter(call_, static_cast<decltype(element)*>(call_.grad), call_.grad_strides, block_,
                logits_, stream_);
      });
    });
  }

  RJM_INLINE void group_gradient(int g, Int first, int classes) {
    const LossConstants<Vec<Real>>& s = groups_.constants();
    const int64_t pitch = shape_.pitch;
    const RowGradient<V> row = groups_.scaled(group_[g], state_[g]);
    const Mask pivot = group_[g].pivot, silent = groups_.silent(group_[g]);
    Real* at = logits_ + g * kBand;
    const auto finished = [&](V values) RJM_LAMBDA {
      return (values.template as<Ints<Real>>() & ~silent).template as<Vec<Real>>();
    };
    if (kPlain && lifts_pivots_ && call_.stage == Stage::kStep) {
      Real at_pivots[kBand];
      store_band(at_pivots, finished(row.pivot_gradient));
      for (int c = 0; c < classes; ++c, at += pitch) {
        store_band(at, finished(band_at(at) * row.coefficient));
      }
      for_each_pivot(g, [&](int lane, Real& value) RJM_LAMBDA { value = at_pivots[lane]; });
      return;
    }
    for (int c = 0; c < classes; ++c, at += pitch) {
      const Level<V> level = level_of<Capped>(band_at(at), s);
      const V given = Soft && given_ != nullptr ? band_at(given_ + (at - logits_)) : V{};
      const V share = Soft ? share_of(given, weight_of(first + c), s) : V{};
      const V below = row.shift - level.value, others = class_gradient<Soft>(below, share, row, s);
      V values = choose(pivot == Groups::all(first + c), row.pivot_gradient, others);
      if (!Soft && call_.entropy_grad_output) values = add_entropy_gradient(values, below, row, s);
      store_band(at, finished(Capped ? values * level.slope : values));
    }
  }

  // Visits each row's pivot in the tile. Rows with none get a place in the padding.
  template <class Visit>
  RJM_INLINE void for_each_pivot(int g, Visit visit) {
    Real* column = logits_ + g * kBand;
    const int32_t* offsets = pivot_offsets_ + g * kBand;
#pragma GCC unroll 64
    for (int lane = 0; lane < kBand; ++lane) visit(lane, column[int64_t{offsets[lane]} + lane]);
  }

  const Call call_;
  Groups groups_;
  const TileShape shape_;
  const int64_t begin_, end_;
  Real* const logits_;  // becomes the exponentials if those are kept, and then the gradient
  Real* const given_;
  const bool resident_;
  // Pivots leave the tile before the sums and come back after the gradient, which is cheaper than
  // a test at each class. The tile keeps the exponentials in between.
  const bool lifts_pivots_;
  const bool stream_;
  const bool with_moment_ = call_.entropy != nullptr;

  TileBlock block_{};
  int count_ = 0;  // groups in this tile
  typename Groups::Group group_[kMostGroups];
  RowSums<V> sums_[kMostGroups];
  V pivot_given_[kMostGroups];
  int32_t pivot_offsets_[TileShape::kMostRows];
  Real lifted_[TileShape::kMostRows];
  Totals<Wide> wide_[kMostGroups];
  Wide moment_[kMostGroups];
  RowState<V> state_[kMostGroups] = {};
};

}  // namespace
}  // namespace rjm
