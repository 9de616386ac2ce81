// Systematic sampling of each row of a gradient. Built once for each instruction set.
//
// One pass over the row notes the running sum of magnitudes after each block of classes. The second
// goes back only into the blocks that hold a point. All sums are doubles: in a float, a peaked
// row's small entries would not move the sum, and so would never be picked.
#include "sampling.h"

#include <cfloat>

#include "staging.h"

namespace rjm {
namespace {

constexpr int kWide = kLanes<double>, kVectors = kSamplingBlock / kWide;
using Block = Doubles[kVectors];

template <class Real>
RJM_INLINE Vec<Real> magnitudes(Vec<Real> values) {
  using Bits = typename Simd<Real>::Bits;
  return bit_cast<Vec<Real>>(bit_cast<Bits>(values) & (~Bits{} >> 1));
}

template <class T>
RJM_INLINE void load_magnitudes(const T* from, Block& to) {
  using Real = RealOf<T>;
#pragma GCC unroll 32
  for (int at = 0; at < kSamplingBlock; at += kLanes<Real>) {
    const Vec<Real> loaded = magnitudes<Real>(load(from + at));
    if constexpr (sizeof(Real) == sizeof(double)) {
      to[at / kWide] = loaded;
    } else {
      to[at / kWide] = widen_half<0>(loaded);
      to[at / kWide + 1] = widen_half<1>(loaded);
    }
  }
}

template <int Count = kVectors, class V>
RJM_INLINE V sum_in_pairs(const V* parts) {
  if constexpr (Count == 1) {
    return *parts;
  } else {
    return sum_in_pairs<Count / 2>(parts) + sum_in_pairs<Count / 2>(parts + Count / 2);
  }
}

template <class V>
RJM_INLINE auto sum_of_lanes(V values) {
  return fold(values, [](V a, V b) RJM_LAMBDA { return a + b; })[0];
}

template <int Distance = 1, int... Lane>
RJM_INLINE Doubles running_sums(Doubles values, LaneList<Lane...> lanes) {
  if constexpr (Distance == kWide) {
    return values;
  } else {
    const Doubles earlier = shuffle<(kWide + Lane - Distance)...>(Doubles{}, values);
    return running_sums<2 * Distance>(values + earlier, lanes);
  }
}

template <class T>
class RowSampler {
  using Real = RealOf<T>;

 public:
  RowSampler(const SamplingCall& call, int64_t row, double* block_ends)
      : grad_(static_cast<const T*>(call.grad) + row * call.pitch),
        ids_(call.ids + row * call.slots),
        values_(static_cast<Real*>(call.values) + row * call.slots),
        block_ends_(block_ends),
        classes_(call.classes),
        slots_(call.slots),
        draw_(call.draws[row]) {}

  void run() {
    const double total = sum_blocks();
    if (!(total <= DBL_MAX)) {
      keep(0, static_cast<Real>(__builtin_nan("")));
    } else if (total > 0) {
      // Only a row of doubles can be so small that the quotient overflows. It gets fewer points.
      density_ = lesser(static_cast<double>(slots_) / total, DBL_MAX);
      step_ = static_cast<Real>(1 / density_);
      for (int64_t block = 0; block * kSamplingBlock < classes_; ++block) {
        if (holds_next_point(position(block_ends_[block]))) sample_block(block);
      }
    }
    std::memset(ids_ + kept_, 0, static_cast<size_t>(slots_ - kept_) * sizeof *ids_);
    std::memset(values_ + kept_, 0, static_cast<size_t>(slots_ - kept_) * sizeof *values_);
  }

 private:
  RJM_INLINE void load_block(int64_t first, Block& to) const {
    if (first + kSamplingBlock <= classes_) return load_magnitudes(grad_ + first, to);
    T padded[kSamplingBlock] = {};
    std::memcpy(padded, grad_ + first, static_cast<size_t>(classes_ - first) * sizeof(T));
    load_magnitudes(padded, to);
  }

  double sum_blocks() {
    double total = 0;
    for (int64_t first = 0; first < classes_; first += kSamplingBlock) {
      prefetch<kSamplingBlock>(grad_ + first, kPrefetchBytes);
      Block block;
      load_block(first, block);
      total += sum_of_lanes(sum_in_pairs(block));
      block_ends_[first / kSamplingBlock] = total;
    }
    return total;
  }

  // Rescales a running sum so that the points lie at 0, 1, 2 and so on.
  template <class V>
  RJM_INLINE V position(V sum) const {
    return sum * density_ - draw_;
  }

  RJM_INLINE bool holds_next_point(double end) const {
    return end > next_point_ && next_point_ < static_cast<double>(slots_);
  }

  RJM_INLINE void sample_block(int64_t block) {
    const int64_t first = block * kSamplingBlock;
    Block ends;
    load_block(first, ends);
    double before = block > 0 ? block_ends_[block - 1] : 0;
#pragma GCC unroll 32
    for (Doubles& each : ends) {
      const Doubles sums = running_sums(each, AllLanes<kWide>{});
      each = position(sums + before);
      before += sums[kWide - 1];
    }
    while (holds_next_point(ends[kVectors - 1][kWide - 1])) {
      Ints<double> passed[kVectors];  // -1 for each class that ends before the point
#pragma GCC unroll 32
      for (int i = 0; i < kVectors; ++i) passed[i] = ends[i] <= next_point_;
      const int64_t hit = -sum_of_lanes(sum_in_pairs(passed));
      const double end = ends[hit / kWide][hit % kWide];
      // Rounding can leave the sums out of order in their last bit. So each turn uses up a point,
      // and a class without a gradient is not kept.
      next_point_ = greater(__builtin_ceil(end), next_point_ + 1);
      const Real entry = first + hit < classes_ ? load_one(grad_ + first + hit) : 0;
      if (entry != 0) keep(first + hit, entry < 0 ? lesser(entry, -step_) : greater(entry, step_));
    }
  }

  RJM_INLINE void keep(int64_t id, Real value) {
    ids_[kept_] = static_cast<int32_t>(id);
    values_[kept_++] = value;
  }

  const T* const grad_;
  int32_t* const ids_;
  Real* const values_;
  double* const block_ends_;
  const int64_t classes_, slots_;
  const double draw_;
  double density_ = 0;  // points for each unit of the running sum
  double next_point_ = 0;
  Real step_ = 0;
  int64_t kept_ = 0;
};

}  // namespace

template <>
void sample_rows<RJM_THIS_INSTRUCTION_SET>(const SamplingCall& call, const Range& range) {
  with_any_element(call.dtype, [&](auto element) {
    for (int64_t row = range.begin; row < range.end; ++row) {
      RowSampler<decltype(element)>(call, row, static_cast<double*>(range.scratch)).run();
    }
  });
}

}  // namespace rjm
