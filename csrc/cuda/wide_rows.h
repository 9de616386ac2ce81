// The mapping for rows of many classes. A team of 8 to 1024 threads owns a row, or a split of one,
// and its lanes run along the classes, a pack each.
//
// The online softmax takes one pass. The single step keeps the packs in shared memory
// as they go by, so a row that fits there is read once; of a wider one, the rest is read again.
// The few classes outside a row's whole packs go singly, as do all if they are not adjacent.
#pragma once

#include "classes.h"

namespace rjm {
namespace {

template <class T, LossVariant Kind>
class WideRows {
 public:
  using Real = RealOf<T>;
  using Classes = RowClasses<T, Kind>;
  static constexpr int kResidentThreads = most_threads(RowMapping::kWideRows, Kind, sizeof(T) == 8);

  RJM_DEVICE WideRows(const KernelArgs<Real>& args, const Row& row, const Classes& classes)
      : call_(args.call),
        config_(args.config),
        team_{args.config.team},
        row_(row),
        classes_(classes),
        first_held_(scratch_bytes(blockDim.x) / unsigned{kPackBytes} +
                    team_.number() * config_.held) {}

  RJM_DEVICE void sum(typename Classes::RowPartial& partial, Real& top, bool wanted) {
    if (!wanted) return;
    if (classes_.needs_stats()) {
      sum_split<true>(partial, top);
    } else {
      sum_split<false>(partial, top);
    }
  }

  RJM_DEVICE void write_gradient(const RowGradient<Real>& factors, bool masked) {
    team_.sync();  // a pack is not written by the thread that summed and kept it
    if (row_.exists()) {
      T* const grad = start_in(static_cast<T*>(call_.grad), call_.grad_strides);
      if (masked) {
        write_zeros(grad);
      } else {
        write_values(grad, factors);
      }
    }
    team_.sync();  // before the next row replaces the kept packs
  }

 private:
  // Loads that a thread issues before it waits for the first. Where a pack takes much arithmetic,
  // fewer hide the memory's latency, and more would only cost registers and code.
  template <bool WithStats>
  static RJM_DEVICE constexpr int loads_in_flight() {
    if (Kind == LossVariant::kCapped || Kind == LossVariant::kSmoothed) {
      return sizeof(T) == 2 && WithStats ? 1 : 2;
    }
    return sizeof(T) == 4 || !(Classes::kSoft || WithStats) ? 4 : 2;
  }

  template <class Pointer>
  RJM_DEVICE Pointer start_in(Pointer tensor, const Strides& strides) const {
    return tensor + position_of(call_, row_.number).offset(strides) + row_.begin * strides.classes;
  }

  RJM_DEVICE int length() const { return row_.end - row_.begin; }

  // One index from the start of shared memory: a pointer would be worked out anew for each pack.
  RJM_DEVICE Pack* held(int pack) const {
    return reinterpret_cast<Pack*>(shared_memory()) + (first_held_ + pack);
  }

  RJM_DEVICE Cut<T> cut_split(const T* start, const Strides& strides) const {
    return strides.classes == 1 ? cut_run(start, length()) : Cut<T>{0, 0};
  }

  template <class Visit>
  RJM_DEVICE void for_singles(const Cut<T>& cut, Visit visit) const {
    RJM_NO_UNROLL
    for (int i = team_.lane(); i < cut.singles(length()); i += team_.size) visit(cut.single(i));
  }

  template <bool WithStats>
  RJM_DEVICE void sum_split(typename Classes::RowPartial& partial, Real& top) const {
    constexpr int kInFlight = loads_in_flight<WithStats>();
    const T* const logits = start_in(static_cast<const T*>(call_.logits), call_.logit_strides);
    const Cut<T> cut = cut_split(logits, call_.logit_strides);
    const Pack* const packs = reinterpret_cast<const Pack*>(logits + cut.head);
    RJM_NO_UNROLL
    for (int base = team_.lane(); base < cut.packs; base += kInFlight * team_.size) {
      // Given a test of the first pack too, nvcc waits for that pack before it issues the others.
      Pack raw[kInFlight];
      RJM_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const int pack = base + k * team_.size;
        raw[k] = k == 0 || pack < cut.packs ? load(packs + pack) : Pack{};
      }
      RJM_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const int pack = base + k * team_.size;
        if (k > 0 && pack >= cut.packs) break;
        if (pack < config_.held) store(held(pack), raw[k]);
        classes_.template add<WithStats>(partial, top, unpack<T>(raw[k]),
                                         row_.begin + cut.start_of(pack), 1);
      }
    }
    for_singles(cut, [&](int c) {
      const auto logit = load_fragment<1>(logits + c * call_.logit_strides.classes, 1);
      classes_.template add<WithStats>(partial, top, logit, row_.begin + c, 1);
    });
  }

  RJM_DEVICE void write_zeros(T* grad) const {
    const Cut<T> cut = cut_split(grad, call_.grad_strides);
    RJM_NO_UNROLL
    for (int pack = team_.lane(); pack < cut.packs; pack += team_.size) {
      store(reinterpret_cast<Pack*>(grad + cut.head) + pack, Pack{});
    }
    for_singles(cut, [&](int c) { store(grad + c * call_.grad_strides.classes, narrow<T>(0)); });
  }

  // Writes the packs [begin, end) of the gradient, whose logits `read` gives. Backwards, since what
  // was read last is the likeliest to be in the cache still.
  template <int InFlight, bool MayHaveEntropy, class Read>
  RJM_DEVICE void write_packs(T* grad, const Cut<T>& cut, int begin, int end,
                              const RowGradient<Real>& factors, Read read) const {
    Pack* const to = reinterpret_cast<Pack*>(grad + cut.head);
    RJM_NO_UNROLL
    for (int base = end - 1 - team_.lane(); base >= begin; base -= InFlight * team_.size) {
      decltype(read(0)) raw[InFlight];
      RJM_UNROLL
      for (int k = 0; k < InFlight; ++k) {
        const int pack = base - k * team_.size;
        raw[k] = k == 0 || pack >= begin ? read(pack) : decltype(read(0)){};
      }
      RJM_UNROLL
      for (int k = 0; k < InFlight; ++k) {
        const int pack = base - k * team_.size;
        if (k > 0 && pack < begin) break;
        const auto values = classes_.template gradient<MayHaveEntropy>(
            factors, unpack<T>(raw[k]), row_.begin + cut.start_of(pack), 1);
        store_streaming(to + pack, to_pack<T>(values));
      }
    }
  }

  RJM_DEVICE void write_values(T* grad, const RowGradient<Real>& factors) const {
    constexpr int kInFlight = loads_in_flight<false>();
    const T* const logits = start_in(static_cast<const T*>(call_.logits), call_.logit_strides);
    Cut<T> cut = cut_split(logits, call_.logit_strides);
    const Pack* const packs = reinterpret_cast<const Pack*>(logits + cut.head);
    // If the gradient is aligned otherwise than the logits, each of its packs straddles two.
    const int skew = (skew_of(logits) - skew_of(grad)) & (kPerPack<T> - 1);
    if (skew != 0) cut = {cut.head + skew, cut.packs - 1};
    const bool with_entropy = classes_.has_entropy_gradient();
    if (cut.packs <= 0 || call_.grad_strides.classes != 1 || (skew != 0 && with_entropy))
      cut = {0, 0};
    // These come first, so that what only they need holds no register in the loops below.
    for_singles(cut, [&](int c) {
      const auto logit = load_fragment<1>(logits + c * call_.logit_strides.classes, 1);
      const Real value = classes_.gradient(factors, logit, row_.begin + c, 1).at[0];
      store(grad + c * call_.grad_strides.classes, narrow<T>(value));
    });

    const auto read = [&](int pack) {
      return load(pack < config_.held ? held(pack) : packs + pack);
    };
    if (skew != 0) {
      write_packs<kInFlight / 2, false>(grad, cut, 0, cut.packs, factors, [&](int pack) {
        return Straddling{read(pack), read(pack + 1), skew};
      });
    } else if (with_entropy) {
      write_packs<kInFlight / 2, true>(grad, cut, 0, cut.packs, factors, read);
    } else {
      // The usual case tests nothing for each pack: first those that were not kept, then the rest.
      constexpr bool kWouldSpill = Kind == LossVariant::kCapped && sizeof(T) == 2;
      int end = cut.packs;
      RJM_NO_UNROLL
      while (end > 0) {
        const bool are_held = end <= config_.held;
        const int begin = are_held ? 0 : config_.held;
        const Pack* const from = are_held ? held(0) : packs;
        write_packs<kWouldSpill ? 1 : kInFlight, false>(
            grad, cut, begin, end, factors, [&](int pack) { return load(from + pack); });
        end = begin;
      }
    }
  }

  const Call& call_;
  const LaunchConfig& config_;
  const Team team_;
  const Row& row_;
  const Classes& classes_;
  const int first_held_;
};

}  // namespace
}  // namespace rjm
