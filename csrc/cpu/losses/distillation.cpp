// The distillation loss and its gradient. Built once for each instruction set.
//
// Each model's logits come from memory once, into a tile of bands that stays in cache for the other
// passes. A tile is one long row, or else one row in each lane. Values that belong to a row are
// bands too, so the two differ only in how they are copied and in whether lanes are combined.
//
// With many classes in lanes, the threads' tiles would not fit in the cache that they share.
// Then only a block of each is held, and each pass reads the logits again.
#include "distillation_math.h"
#include "staging.h"

namespace rjm {
namespace {

constexpr int kParts = 2;
// Bands that are copied together, and summed in Real before the sum moves to double.
constexpr int64_t kBlockBands = 32;
// Below this, finishing a row by itself costs more than transposing it.
constexpr int64_t kFewestLongRowClasses = 128;
// The classes of a tile with rows in lanes that a thread may always hold, those that it holds at
// most, and those of all threads together. Tests lower the second.
#ifndef RJM_MOST_HELD_CLASSES
#define RJM_MOST_HELD_CLASSES (1 << 16)
#endif
constexpr int64_t kOwnClasses = 1 << 12, kMostHeldClasses = RJM_MOST_HELD_CLASSES,
                  kSharedClasses = 1 << 17;
// The gradient of a class with more than this of the student's probability is found as minus the
// sum of the others', in which nothing cancels.
constexpr double kConfident = 0.75;

template <class Real>
class Distillation {
  using V = Band<Vec<Real>, kParts>;
  using M = Math<V>;
  static constexpr int kBand = V::kSize;

 public:
  static bool has_rows_in_lanes(const DistillationCall& call) {
    const bool rows_adjacent = call.strides.inner == 1 && call.inner >= kBand;
    return call.classes < kFewestLongRowClasses || (call.strides.classes != 1 && rows_adjacent);
  }

  static bool holds_tile(const DistillationCall& call, const Range& range) {
    if (!has_rows_in_lanes(call)) return true;
    const int64_t share = kSharedClasses * (range.end - range.begin) / (call.outer * call.inner);
    return call.classes <= lesser(greater(share, kOwnClasses), kMostHeldClasses);
  }

  static int64_t band_count(const DistillationCall& call) {
    return has_rows_in_lanes(call) ? call.classes : (call.classes + kBand - 1) / kBand;
  }

  // Copies may run over by a band.
  static int64_t plane_size(const DistillationCall& call, const Range& range) {
    return ((holds_tile(call, range) ? band_count(call) : kBlockBands) + 2) * kBand;
  }

  static size_t scratch_bytes(const DistillationCall& call, const Range& range) {
    return static_cast<size_t>((call.softcap > 0 ? 4 : 3) * plane_size(call, range)) * sizeof(Real);
  }

  Distillation(const DistillationCall& call, const Range& range)
      : call_(call),
        range_(range),
        rows_in_lanes_(has_rows_in_lanes(call)),
        holds_tile_(holds_tile(call, range)),
        bands_(band_count(call)),
        plane_size_(plane_size(call, range)),
        student_(
            model_of(call.logits, call.dtype, call.strides, call.logit_scale, call.softcap, 0)),
        teacher_(model_of(call.teacher_logits, call.teacher_dtype, call.teacher_strides,
                          call.teacher_logit_scale, call.teacher_softcap, 1)),
        common_unit_(common_unit_of(student_.unit, teacher_.unit)),
        overlaps_(plane(2)),
        slopes_(call.softcap > 0 ? plane(3) : nullptr) {}

  double run() {
    // Below this, q * log(p / y) could underflow, and the limit is exact.
    constexpr double least_q = sizeof(Real) == sizeof(float) ? 1e-30 : 1e-290;
    if (call_.jsd_beta > 0) return run(JensenShannon<Real>(call_.jsd_beta));
    if (call_.q < least_q) return run(Amari<Real, AmariCase::kForward>(0));
    if (call_.q == 1) return run(Amari<Real, AmariCase::kReverse>(1));
    return run(Amari<Real, AmariCase::kBetween>(call_.q));
  }

 private:
  // A model's logits. Its *levels* are as in row_math.h: times `unit`, they are the tempered
  // logits.
  struct Model {
    const void* logits;
    DType dtype;
    Strides strides;
    double unit, cap_ratio;  // logit_scale / softcap, or 0
    Real* levels;
  };

  // The rows of a tile. Lanes beyond `count` repeat the last.
  struct Rows {
    int64_t first;
    int count;
    V factor;  // on the gradient for the tempered logits
    V active;  // 0 where the gradient is zero whatever the row holds, and otherwise 1
  };

  struct Offsets {
    int64_t of_row[kBand];
    bool adjacent;
  };

  // What turns the levels of a class into log2 p and log2 y.
  struct Normalizers {
    V student_top, teacher_top, student_log2_sum, teacher_log2_sum, log2_sum_ratio;
    V student_sum, entropy;
    V undefined;  // NaN if either model has no distribution, and otherwise 0
  };

  Real* plane(int index) const { return static_cast<Real*>(range_.scratch) + index * plane_size_; }

  Model model_of(const void* logits, DType dtype, Strides strides, double scale, double softcap,
                 int index) const {
    const double unit = (softcap > 0 ? softcap : scale) / call_.temperature;
    return {logits, dtype, strides, unit, softcap > 0 ? scale / softcap : 0, plane(index)};
  }

  // No gap grows in this unit, so none overflows. The student's shrink by a power of two, which is
  // exact.
  static double common_unit_of(double student_unit, double teacher_unit) {
    double unit = student_unit;
    while (unit > 0 && unit < teacher_unit) unit *= 2;
    return unit;
  }

  static RJM_INLINE V band_at(const Real* plane, int64_t band) {
    return load_band<kParts>(plane + band * kBand);
  }

  // The bands [begin, end) of a tile, which lie at [first, last) in the planes.
  struct Block {
    int64_t begin, end, first, last;
  };

  RJM_INLINE Block block_from(int64_t begin) const {
    const int64_t end = lesser(begin + kBlockBands, bands_), first = holds_tile_ ? begin : 0;
    return {begin, end, first, first + end - begin};
  }

  struct DoNothing {
    RJM_INLINE void operator()(const Block&) const {}
  };

  template <class Divergence>
  RJM_NOINLINE double run(const Divergence divergence) {
    const int together = rows_in_lanes_ ? kBand : 1;
    double total = 0;
    for (int64_t first = range_.begin; first < range_.end; first += together) {
      const Rows rows =
          open(first, static_cast<int>(lesser<int64_t>(together, range_.end - first)));
      V loss{}, entropy{};
      if (rows_in_lanes_ || is_needed(first)) {
        const Normalizers normalizers = normalize(rows);
        loss = compare(divergence, rows, normalizers);
        entropy = normalizers.entropy;
      } else if (call_.grad != nullptr) {
        write_gradient(rows, DoNothing{}, [](int64_t) RJM_LAMBDA { return V{}; });
      }
      total += close(rows, loss, entropy);
    }
    if (range_.streams) finish_streaming();
    return total;
  }

  RJM_INLINE bool is_counted(int64_t row) const { return call_.mask == nullptr || call_.mask[row]; }

  RJM_INLINE Real weight_of(int64_t row) const {
    return call_.sample_weight != nullptr ? static_cast<const Real*>(call_.sample_weight)[row] : 1;
  }

  RJM_INLINE bool is_needed(int64_t row) const {
    return is_counted(row) &&
           (weight_of(row) != 0 || call_.row_loss != nullptr || call_.entropy != nullptr);
  }

  RJM_NOINLINE Rows open(int64_t first, int count) const {
    const Real scale = inverse_of<Real>(call_.divisor);
    const auto chain = static_cast<Real>(call_.logit_scale / call_.temperature);
    const Real* const grad_outputs = static_cast<const Real*>(call_.grad_outputs);
    Real factors[kBand] = {}, active[kBand] = {};
    for (int lane = 0; lane < count; ++lane) {
      const int64_t row = first + lane;
      const Real grad_output =
          grad_outputs != nullptr ? grad_outputs[row] : static_cast<Real>(call_.grad_output);
      factors[lane] = grad_output * scale * weight_of(row) * chain;
      active[lane] = is_counted(row) && weight_of(row) != 0 && scale != 0;
    }
    if (rows_in_lanes_) return {first, count, band_at(factors, 0), band_at(active, 0)};
    return {first, count, M::splat(factors[0]), M::splat(active[0])};
  }

  // Writes the rows' results, and returns the sum of their weighted losses.
  RJM_NOINLINE double close(const Rows& rows, V losses, V entropies) const {
    double total = 0;
    for (int lane = 0; lane < rows.count; ++lane) {
      const int64_t row = rows.first + lane;
      const auto put = [row](void* results, Real value) RJM_LAMBDA {
        if (results != nullptr) static_cast<Real*>(results)[row] = value;
      };
      const bool counted = is_counted(row);
      const Real weighted = counted && weight_of(row) != 0 ? losses[lane] * weight_of(row) : 0;
      put(call_.losses, weighted);
      put(call_.row_loss, counted ? losses[lane] : 0);
      put(call_.entropy, counted ? entropies[lane] : 0);
      total += weighted;
    }
    return total;
  }

  RJM_INLINE int64_t row_offset(const Strides& strides, int64_t row) const {
    return row / call_.inner * strides.outer + row % call_.inner * strides.inner;
  }

  RJM_NOINLINE void find_offsets(const Strides strides, const Rows& rows, Offsets& offsets) const {
    int64_t offset = row_offset(strides, rows.first), inner = rows.first % call_.inner;
    offsets.adjacent = rows.count == kBand && strides.inner == 1 && inner + kBand <= call_.inner;
    for (int lane = 0; lane < (rows_in_lanes_ ? kBand : 1); ++lane) {
      offsets.of_row[lane] = offset;
      if (lane + 1 >= rows.count) continue;
      offset += strides.inner;
      if (++inner == call_.inner) offset += strides.outer - inner * strides.inner, inner = 0;
    }
  }

  RJM_NOINLINE void copy_block(const Model& model, const Offsets& offsets,
                               const Block block) const {
    const int64_t stride = model.strides.classes;
    Real* to = model.levels + block.first * kBand;
    with_source(model.logits, model.dtype, [&](auto* logits) RJM_LAMBDA {
      if (!rows_in_lanes_) {
        const int64_t first = block.begin * kBand, last = lesser(block.end * kBand, call_.classes);
        read_run(logits + offsets.of_row[0] + first * stride, stride,
                 static_cast<int>(last - first), to);
        if (last == call_.classes) store_band(to + (last - first), minus_infinity<V>());
      } else if (offsets.adjacent) {
        const auto* const start = logits + offsets.of_row[0];
        const int64_t size = sizeof *logits, ahead = kBlockBands * stride * size;
        for (int64_t c = block.begin; c < block.end; ++c, to += kBand) {
          if (!holds_tile_) prefetch<kBand>(start + c * stride, ahead);
          read_run(start + c * stride, 1, kBand, to);
        }
      } else {
        for (int64_t c = block.begin; c < block.end; ++c, to += kBand) {
#pragma GCC unroll 4
          for (int lane = 0; lane < kBand; ++lane) {
            to[lane] = read_one<Real>(logits + c * stride + offsets.of_row[lane]);
          }
        }
      }
    });
  }

  // Fills a block of the model's plane of levels.
  RJM_INLINE void read_block(const Model& model, const Offsets& offsets, const Block block,
                             Real* slopes) const {
    copy_block(model, offsets, block);
    if (model.cap_ratio == 0) return;
    LossConstants<Vec<Real>> cap{};
    cap.cap_decay_log2 = splat<Vec<Real>>(-2 * kLog2E * model.cap_ratio);
    Real* const levels = model.levels;
    for (int64_t band = block.first; band < block.last; ++band) {
      const Level<V> level = level_of<true>(band_at(levels, band), cap);
      store_band(levels + band * kBand, level.value);
      if (slopes != nullptr) store_band(slopes + band * kBand, level.slope);
    }
  }

  // The first pass. Returns each row's highest level.
  RJM_NOINLINE V read(const Model& model, const Rows& rows, Real* slopes) const {
    Offsets offsets;
    find_offsets(model.strides, rows, offsets);
    const Real* const levels = model.levels;
    V top = minus_infinity<V>();
    for (int64_t begin = 0; begin < bands_; begin += kBlockBands) {
      const Block block = block_from(begin);
      read_block(model, offsets, block, slopes);
      for (int64_t band = block.first; band < block.last; ++band) {
        top = larger(top, band_at(levels, band));
      }
    }
    return rows_in_lanes_ ? top : M::splat(largest_lane(largest_part(top)));
  }

  RJM_NOINLINE void read_again(const Model& model, const Rows& rows, const Block block,
                               Real* slopes) const {
    Offsets offsets;
    find_offsets(model.strides, rows, offsets);
    read_block(model, offsets, block, slopes);
  }

  // Returns what gives a later pass both models' levels.
  RJM_INLINE auto fill_levels(const Rows& rows) const {
    return [this, &rows](const Block& block) RJM_LAMBDA {
      if (holds_tile_) return;
      read_again(student_, rows, block, slopes_);
      read_again(teacher_, rows, block, nullptr);
    };
  }

  // Asks for the next tile of a model while this one is in use.
  struct Prefetcher {
    const char* start;
    int64_t band_bytes;
    RJM_INLINE void operator()(int64_t band) const {
      prefetch<sizeof(V)>(start, band * band_bytes);
    }
  };

  Prefetcher prefetcher_of(const Model& model, const Rows& rows) const {
    const int64_t bytes = element_bytes(model.dtype), stride = model.strides.classes;
    const int64_t next = lesser(rows.first + rows.count, range_.end - 1);
    return {static_cast<const char*>(model.logits) + row_offset(model.strides, next) * bytes,
            (rows_in_lanes_ && stride != 1 ? stride : kBand) * bytes};
  }

  // Sums over the classes. For each block: fill(block), add(band, sums) for each of its bands in
  // the planes, and done(block).
  template <int Count, class Fill, class Add, class Done = DoNothing>
  RJM_INLINE void sum_classes(V (&totals)[Count], Fill fill, Add add, Done done = {}) const {
    WideBandSum<Real, kParts> wide[Count] = {};
    const int64_t bands = bands_;
    for (int64_t begin = 0; begin < bands; begin += kBlockBands) {
      const Block block = block_from(begin);
      fill(block);
      V sums[Count] = {};
      for (int64_t band = block.first; band < block.last; ++band) add(band, sums);
      done(block);
      if (rows_in_lanes_ && bands <= kBlockBands) {
        RJM_EACH_PART(Count) totals[k] = sums[k];
        return;
      }
      RJM_EACH_PART(Count) wide[k].add(sums[k]);
    }
    RJM_EACH_PART(Count) totals[k] = by_row(wide[k]);
  }

  RJM_NOINLINE V by_row(const WideBandSum<Real, kParts>& sum) const {
    if (rows_in_lanes_) return sum.narrow();
    return M::splat(static_cast<Real>(sum.part[0].total() + sum.part[1].total()));
  }

  RJM_NOINLINE Normalizers normalize(const Rows& rows) const {
    const V student_top = read(student_, rows, slopes_),
            teacher_top = read(teacher_, rows, nullptr);
    const V student_unit = splat<V>(student_.unit * kLog2E);
    const V teacher_unit = splat<V>(teacher_.unit * kLog2E);
    const Real *const students = student_.levels, *const teachers = teacher_.levels;
    const Prefetcher fetch = prefetcher_of(student_, rows);
    // The difference is summed by itself, as it has the digits that the two sums round away.
    enum { kStudent, kTeacher, kDifference };
    V totals[3];
    sum_classes(totals, fill_levels(rows), [=](int64_t band, V* sums) RJM_LAMBDA {
      fetch(band);
      const V student = M::exp2((band_at(students, band) - student_top) * student_unit);
      const V teacher = M::exp2((band_at(teachers, band) - teacher_top) * teacher_unit);
      sums[kStudent] += student;
      sums[kTeacher] += teacher;
      sums[kDifference] += student - teacher;
    });
    const V difference = totals[kDifference], one = splat<V>(1), to_log2 = splat<V>(kLog2E);
    const V lesser_sum = smaller(totals[kStudent], totals[kTeacher]);
    const V log2_lesser = M::log1p(lesser_sum - one) * to_log2;
    const V log2_spread = M::log1p(M::abs(difference) / lesser_sum) * to_log2;
    const V log2_ratio = M::copysign(log2_spread, difference);
    return {
        student_top,
        teacher_top,
        log2_lesser + larger(V{}, log2_ratio),
        log2_lesser + larger(V{}, -log2_ratio),
        log2_ratio,
        totals[kStudent],
        call_.entropy != nullptr ? entropy_of_student(rows, student_top, totals[kStudent]) : V{},
        difference - difference};
  }

  RJM_NOINLINE V entropy_of_student(const Rows& rows, const V top, const V sum) const {
    const V unit = splat<V>(student_.unit * kLog2E), one = splat<V>(1);
    const Real* const levels = student_.levels;
    enum { kBelowTop, kMoment };
    V totals[2];
    const auto fill = [&](const Block& block) RJM_LAMBDA {
      if (!holds_tile_) read_again(student_, rows, block, nullptr);
    };
    sum_classes(totals, fill, [=](int64_t band, V* sums) RJM_LAMBDA {
      const V gap = (band_at(levels, band) - top) * unit, exp = M::exp2(gap);
      sums[kBelowTop] += choose(gap == V{}, V{}, exp);
      sums[kMoment] -= product(exp, gap);
    });
    // With one class at the top, the others' own sum has the digits of a confident row.
    const V others = choose(sum < splat<V>(1.5), totals[kBelowTop], sum - one);
    return M::fma(totals[kMoment] / sum, splat<V>(kLn2), M::log1p(others));
  }

  // Returns the rows' losses, and writes their gradient.
  template <class Divergence>
  RJM_INLINE V compare(const Divergence& divergence, const Rows& rows, const Normalizers n) const {
    // Both models' gaps are brought to one unit, to be subtracted.
    const V shrink = splat<V>(student_.unit / common_unit_);
    const V minus_student_top = -n.student_top * shrink;
    const V student_unit = splat<V>(common_unit_ * kLog2E);
    const V teacher_unit = splat<V>(teacher_.unit * kLog2E);
    const V minus_unit_ratio = splat<V>(-teacher_.unit / common_unit_);
    const V small_unit = splat<V>(common_unit_ * kLog2E / kRatioHeadroom);
    const V minus_small_sum_ratio = n.log2_sum_ratio * splat<V>(-1 / kRatioHeadroom);
    const Prefetcher fetch = prefetcher_of(teacher_, rows);
    // Once a band has been read, its pull and its p take its place.
    Real *const students = student_.levels, *const teachers = teacher_.levels;
    Real* const overlaps = overlaps_;
    Rows scaled = rows;
    scaled.factor += n.undefined;
    Offsets offsets;
    if (call_.grad != nullptr) find_offsets(call_.grad_strides, rows, offsets);

    enum { kLoss, kPull, kOverlap };
    V totals[Divergence::kPullIsGradient ? 1 : Divergence::kHasOverlap ? 3 : 2];
    const auto add = [=](int64_t band, V* sums) RJM_LAMBDA {
      fetch(band);
      const V student_gap = M::fma(band_at(students, band), shrink, minus_student_top);
      const V teacher_gap = band_at(teachers, band) - n.teacher_top;
      const V small_ratio = M::fma(M::fma(teacher_gap, minus_unit_ratio, student_gap), small_unit,
                                   minus_small_sum_ratio);
      const V greater_share =
          M::exp2(larger(M::fma(student_gap, student_unit, -n.student_log2_sum),
                         M::fma(teacher_gap, teacher_unit, -n.teacher_log2_sum)));
      // The ratio is NaN at a class that both models mask.
      const ClassTerms<V> terms =
          divergence.terms(choose(small_ratio == small_ratio, small_ratio, V{}), greater_share);
      sums[kLoss] += terms.loss;
      store_band(students + band * kBand, terms.pull);
      if constexpr (!Divergence::kPullIsGradient) {
        sums[kPull] += terms.pull;
        store_band(teachers + band * kBand, terms.student);
      }
      if constexpr (Divergence::kHasOverlap) {
        sums[kOverlap] += terms.overlap;
        store_band(overlaps + band * kBand, terms.overlap);
      }
    };
    sum_classes(totals, fill_levels(rows), add, [&](const Block& block) RJM_LAMBDA {
      if (Divergence::kPullIsGradient && call_.grad != nullptr) {
        write_block(scaled, offsets, block);
      }
    });
    if constexpr (!Divergence::kPullIsGradient) {
      if (call_.grad != nullptr) {
        const V overlap =
            Divergence::kHasOverlap ? totals[sizeof totals / sizeof(V) - 1] : splat<V>(1);
        const auto write = [&](auto fill_terms) RJM_LAMBDA {
          center_pulls(scaled, divergence.weights, Divergence::kHasOverlap, totals[kPull], overlap,
                       n.student_sum, fill_terms);
        };
        if (holds_tile_) {
          write(DoNothing{});
        } else {
          write([add, fill = fill_levels(rows)](const Block& block) RJM_LAMBDA {
            fill(block);
            V unused[3] = {};
            for (int64_t band = block.first; band < block.last; ++band) add(band, unused);
          });
        }
      }
    }
    return larger(V{}, totals[kLoss]) + n.undefined;
  }

  // Writes the gradient from the planes of pulls, probabilities and overlaps.
  template <class Fill>
  RJM_NOINLINE void center_pulls(Rows rows, const GradientWeights weights, bool has_overlap,
                                 V pull_sum, V overlap_sum, V student_sum, Fill fill) const {
    const Real *const pulls = student_.levels, *const students = teacher_.levels;
    const auto by_overlap = overlap_sum < splat<V>(weights.little_overlap);
    const Real* const overlaps = has_overlap && any(by_overlap) ? overlaps_ : pulls;
    const V center = choose(by_overlap, overlap_sum, pull_sum), confident = splat<V>(kConfident);
    rows.factor *= choose(by_overlap, splat<V>(-weights.overlap), splat<V>(weights.pull));
    const auto centered = [=](int64_t band) RJM_LAMBDA {
      const V own = choose(by_overlap, band_at(overlaps, band), band_at(pulls, band));
      return M::fma(band_at(students, band), -center, own);
    };
    V others[1] = {};
    if (any(student_sum * confident < splat<V>(1.01))) {
      sum_classes(others, fill, [=](int64_t band, V* sums) RJM_LAMBDA {
        sums[0] += choose(band_at(students, band) > confident, V{}, centered(band));
      });
    }
    const V of_confident = -others[0];
    write_gradient(rows, fill, [=](int64_t band) RJM_LAMBDA {
      return choose(band_at(students, band) > confident, of_confident, centered(band));
    });
  }

  static RJM_INLINE bool any(typename V::Mask mask) {
    return largest_lane(largest_part(choose(mask, splat<V>(1), V{}))) > 0;
  }

  template <class Fill, class Gradient>
  RJM_INLINE void write_gradient(const Rows& rows, Fill fill, Gradient gradient) const {
    Offsets offsets;
    find_offsets(call_.grad_strides, rows, offsets);
    Real* const values = student_.levels;
    for (int64_t begin = 0; begin < bands_; begin += kBlockBands) {
      const Block block = block_from(begin);
      fill(block);
      for (int64_t band = block.first; band < block.last; ++band) {
        store_band(values + band * kBand, gradient(band));
      }
      write_block(rows, offsets, block);
    }
  }

  // Scales a block of the student's plane, which holds the gradient for the tempered logits, and
  // copies it out.
  RJM_NOINLINE void write_block(const Rows& rows, const Offsets& offsets, const Block block) const {
    Real* const values = student_.levels;
    const Real* const slopes = slopes_;
    const V factor = rows.factor;
    const auto active = rows.active > V{};
    for (int64_t band = block.first; band < block.last; ++band) {
      V value = band_at(values, band) * factor;
      if (slopes != nullptr) value *= band_at(slopes, band);
      store_band(values + band * kBand, choose(active, value, V{}));
    }
    const int64_t stride = call_.grad_strides.classes;
    with_destination<Real>(call_.grad, call_.dtype, [&](auto* grad) RJM_LAMBDA {
      using T = std::remove_reference_t<decltype(*grad)>;
      T* const start = grad + offsets.of_row[0];
      if (!rows_in_lanes_) {
        // The copy lags so that each block's starts on a cache line, as streaming needs.
        const auto lag =
            static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % kLineBytes / sizeof(T));
        const int64_t first = greater<int64_t>(block.begin * kBand - lag, 0);
        const int64_t last = block.end == bands_ ? call_.classes : block.end * kBand - lag;
        write_run(values + first, static_cast<int>(last - first), start + first * stride, stride,
                  range_.streams);
      } else if (offsets.adjacent) {
        for (int64_t c = block.begin, band = block.first; c < block.end; ++c, ++band) {
          write_run(values + band * kBand, kBand, start + c * stride, 1, range_.streams);
        }
      } else {
        for (int64_t c = block.begin, band = block.first; c < block.end; ++c, ++band) {
          T narrowed[kBand];
          store_band(narrowed, band_at(values, band));
          for (int lane = 0; lane < rows.count; ++lane) {
            grad[offsets.of_row[lane] + c * stride] = narrowed[lane];
          }
        }
      }
    });
  }

  const DistillationCall& call_;
  const Range range_;
  const bool rows_in_lanes_, holds_tile_;
  const int64_t bands_, plane_size_;
  const Model student_, teacher_;
  const double common_unit_;
  Real *const overlaps_, *const slopes_;
};

}  // namespace

template <InstructionSet>
double distillation_loss(const DistillationCall& call, const Range& range) {
  return call.dtype == DType::kFloat64 ? Distillation<double>(call, range).run()
                                       : Distillation<float>(call, range).run();
}

template <InstructionSet>
size_t distillation_scratch_bytes(const DistillationCall& call, const Range& range) {
  return call.dtype == DType::kFloat64 ? Distillation<double>::scratch_bytes(call, range)
                                       : Distillation<float>::scratch_bytes(call, range);
}

template double distillation_loss<RJM_THIS_INSTRUCTION_SET>(const DistillationCall&, const Range&);
template size_t distillation_scratch_bytes<RJM_THIS_INSTRUCTION_SET>(const DistillationCall&,
                                                                     const Range&);

}  // namespace rjm
