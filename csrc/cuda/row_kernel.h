// The kernel around a mapping (wide_rows.h, row_tiles.h), which reads and writes the rows.
// This file has what happens once a row: combining the team's sums, the loss, and the saved state.
//
// One kernel serves every stage, so the single step and the backward pass round alike. Whether a
// thread reaches a barrier or a shuffle never depends on its row.
#pragma once

#include "batch_sums.h"
#include "classes.h"

namespace rjm {
namespace {

template <class Real>
RJM_DEVICE Real* warps_inverse_divisor() {
  return DivisorSlot::partials<Real>() + threadIdx.x / kWarp;
}

template <class Mapping>
class RowWork {
  using Real = typename Mapping::Real;
  using Classes = typename Mapping::Classes;
  using RowPartial = typename Classes::RowPartial;
  static constexpr bool kSoft = Classes::kSoft;

 public:
  RJM_DEVICE RowWork(const KernelArgs<Real>& args, int group, int split)
      : args_(args),
        call_(args.call),
        team_{args.config.team},
        row_(open_row(call_, args.config,
                      int64_t{group} * args.config.rows_per_block + team_.number(), split)) {}

  // One thread of the team adds the row's loss to its `loss`.
  RJM_DEVICE void run(double& loss) {
    // The other variants need no q for each class, or only a number, which holds no register.
    const LossConstants<Real> class_constants =
        Classes::kAnyShares ? current_constants(args_) : args_.constants;
    const Classes classes(call_, class_constants, row_);
    Mapping mapping(args_, row_, classes);
    RowState<Real> state{};
    if (call_.stage != Stage::kBackward) {
      RowPartial partial{Peak<Real>::none(), {}};
      Real top = minus_infinity<Real>();
      if (args_.phase == SplitKPhase::kCombine) {
        combine_splits(classes, partial, top);
      } else {
        mapping.sum(partial, top, needs_sums());
      }
      Peak<Real> peak = partial.peak;
      team_.template all_reduce<PeakSlot>(peak);
      classes.rebase(partial, top, peak);
      team_.template all_reduce<SumsSlot>(partial.sums);

      const bool leads = row_.exists() && team_.lane() == 0;
      if (args_.phase == SplitKPhase::kPartials) {
        if (leads) store(row_partials() + row_.begin / args_.config.split_classes, partial);
        return;
      }
      if (row_.exists() && classes.has_probabilities()) row_.pivot = peak.index;
      state = finish(classes, partial, top, leads && row_.begin == 0, loss);
    } else if (row_.is_counted()) {
      state = {saved(kShift),
               saved(kCoefficient),
               saved(kPivotGradient),
               kSoft ? saved(kPowerScale) : 0,
               kSoft ? saved(kTopShare) : 0,
               {}};
      if (classes.has_entropy_gradient()) state.entropy = {saved(kEntropyScale), saved(kMeanBelow)};
      // For a target that has changed since the forward pass.
      if (row_.pivot == kOutOfRange) state.coefficient = not_a_number<Real>();
    }

    if (call_.grad != nullptr) {
      const Real* const grad_outputs = static_cast<const Real*>(call_.grad_output_at);
      const Real grad_output = number_or_load(
          args_.grad_output,
          call_.grad_output_per_row && row_.exists() ? grad_outputs + row_.number : grad_outputs);
      const Real weight = sample_weight(), inverse_divisor = load(warps_inverse_divisor<Real>());
      const Real of_entropy =
          classes.has_entropy_gradient() && row_.exists()
              ? load(static_cast<const Real*>(call_.entropy_grad_output) + row_.number)
              : 0;
      mapping.write_gradient(scale_state(state, grad_output * inverse_divisor * weight, of_entropy,
                                         kSoft ? current_constants(args_) : args_.constants),
                             weight == 0 || inverse_divisor == 0);
    }
  }

 private:
  // 0 masks the row, so that is what an ignored one gets. It is loaded at each use, because the
  // loops over classes have no register to spare.
  RJM_DEVICE Real sample_weight() const {
    const Real* const weights = static_cast<const Real*>(call_.sample_weight);
    const Real weight = weights != nullptr && row_.exists() ? load(weights + row_.number) : 1;
    return row_.is_counted() ? weight : 0;
  }

  RJM_DEVICE bool needs_sums() const {
    if (call_.prediction != nullptr) return row_.exists();
    return call_.row_loss != nullptr || call_.entropy != nullptr ? row_.is_counted()
                                                                 : sample_weight() != 0;
  }

  RJM_DEVICE RowPartial* row_partials() const {
    return static_cast<RowPartial*>(args_.split_partials()) + row_.number * args_.config.splits;
  }

  RJM_DEVICE Real* entry(void* array, int plane) const {
    return static_cast<Real*>(array) + plane * row_count(call_) + row_.number;
  }

  RJM_DEVICE Real saved(int plane) const { return load(entry(call_.state, plane)); }

  // Each lane takes some of the row's splits, as it would otherwise take some of its classes.
  RJM_DEVICE void combine_splits(const Classes& classes, RowPartial& partial, Real& top) const {
    if (!row_.exists()) return;
    RJM_NO_UNROLL
    for (int split = team_.lane(); split < args_.config.splits; split += team_.size) {
      partial.peak.combine(load(&row_partials()[split].peak));
    }
    top = classes.level(partial.peak.logit);
    RJM_NO_UNROLL
    for (int split = team_.lane(); split < args_.config.splits; split += team_.size) {
      RowPartial other = load(row_partials() + split);
      Real other_top = classes.level(other.peak.logit);
      classes.rebase(other, other_top, partial.peak);
      partial.sums.combine(other.sums);
    }
  }

  // All of the team work out the row's state, and the one that `writes` stores the results.
  RJM_DEVICE RowState<Real> finish(const Classes& classes, const RowPartial& partial, Real top,
                                   bool writes, double& loss) const {
    RowSums<Real> sums{top, minus_infinity<Real>(), 0, partial.sums.totals};
    if (classes.has_probabilities()) {
      sums.pivot_level = top;
      sums.pivot_weight = partial.sums.pivot_share;
    } else if (row_.pivot >= 0) {
      const Real* const weights = static_cast<const Real*>(call_.weight);
      sums.pivot_level = partial.sums.pivot_level;
      sums.pivot_weight =
          share_of<Real>(1, weights ? load(weights + row_.pivot) : 1, args_.constants);
    }
    if (writes && call_.prediction != nullptr) {
      store(call_.prediction + row_.number, partial.peak.index + call_.class_start);
    }
    if (call_.stage == Stage::kSums) {
      if (writes) write_sums(sums, partial.sums.moment);
      return {};
    }

    FinishedRow<Real> done =
        finish_row<kSoft>(sums, classes.has_probabilities(), current_constants(args_));
    const bool is_valid = row_.is_counted() && row_.pivot != kOutOfRange;
    const Real fill = row_.is_counted() ? not_a_number<Real>() : 0;
    RowEntropy<Real> entropy{fill, {fill, fill}};
    if (!is_valid) {
      done = {fill, fill, {fill, fill, fill, fill, fill, {}}};
    } else if (call_.entropy != nullptr) {
      entropy = entropy_of(sums, partial.sums.moment, args_.constants);
    }
    done.state.entropy = entropy.state;
    if (writes) {
      const Real weighted = is_valid ? product(sample_weight(), done.loss) : fill;
      loss += weighted;
      if (!call_.reduce) store(entry(call_.loss, 0), weighted);
      if (call_.row_loss != nullptr) store(entry(call_.row_loss, 0), done.loss);
      if (call_.entropy != nullptr) store(entry(call_.entropy, 0), entropy.value);
      if (call_.nll != nullptr) store(entry(call_.nll, 0), done.nll);
      store(entry(call_.state, kShift), done.state.shift);
      store(entry(call_.state, kCoefficient), done.state.coefficient);
      store(entry(call_.state, kPivotGradient), done.state.pivot_gradient);
      if constexpr (kSoft) {
        store(entry(call_.state, kPowerScale), done.state.power_scale);
        store(entry(call_.state, kTopShare), done.state.top_share);
      } else if (call_.differentiable_entropy) {
        store(entry(call_.state, kEntropyScale), entropy.state.scale);
        store(entry(call_.state, kMeanBelow), entropy.state.mean_below);
      }
    }
    return done.state;
  }

  RJM_DEVICE void write_sums(const RowSums<Real>& sums, Real moment) const {
    if (call_.entropy != nullptr) store(entry(call_.entropy, 0), moment);
    store(entry(call_.sums, kTop), sums.top);
    store(entry(call_.sums, kPivotLevel), sums.pivot_level);
    store(entry(call_.sums, kPivotWeight), sums.pivot_weight);
    int plane = kOthers;  // the rest follow in the order of Totals
    for_each_total<true>(sums.totals, sums.totals,
                         [&](Real total, Real) { store(entry(call_.sums, plane++), total); });
  }

  const KernelArgs<Real>& args_;
  const Call& call_;
  const Team team_;
  Row row_;
};

// Returns 1 / divisor, or 0 for a divisor of 0, and saves it for the backward pass.
template <class Real>
RJM_DEVICE Real inverse_divisor_of(const KernelArgs<Real>& args) {
  const Call& call = args.call;
  if (call.stage == Stage::kSums || args.phase == SplitKPhase::kPartials) return 0;
  Real* const saved = static_cast<Real*>(call.state) + inverse_divisor_index(call);
  if (call.stage == Stage::kBackward) return load(saved);
  const double divisor = divisor_of(args);
  const Real inverse = divisor == 0 ? 0 : static_cast<Real>(1 / divisor);
  if (blockIdx.x == 0 && threadIdx.x == 0) store(saved, inverse);
  return inverse;
}

template <class Mapping>
__global__ void __launch_bounds__(Mapping::kResidentThreads, 1)
    row_kernel(const __grid_constant__ KernelArgs<typename Mapping::Real> args) {
  using Real = typename Mapping::Real;
  const Call& call = args.call;
  const LaunchConfig& config = args.config;
  if (guess_was_right<Real>(call)) return;
  // Split-K has no launch to spare for the count.
  if (args.phase == SplitKPhase::kPartials) prepare_sums(args);
  const Real inverse_divisor = inverse_divisor_of(args);
  if (threadIdx.x % kWarp == 0) store(warps_inverse_divisor<Real>(), inverse_divisor);
  __syncwarp();

  // First splits come first, so a row's loss falls to the same block with or without a gradient.
  const int splits =
      args.phase == SplitKPhase::kCombine && call.grad == nullptr ? 1 : config.splits;
  double loss = 0;
  RJM_NO_UNROLL
  for (int work = blockIdx.x; work < splits * config.row_groups; work += gridDim.x) {
    const int split = work < config.row_groups ? 0 : work / config.row_groups;
    const int group = work - split * config.row_groups;
    RowWork<Mapping>(args, group, split).run(loss);
  }
  if (config.loss_partials > 0 && args.phase != SplitKPhase::kPartials) add_to_loss(args, loss);
}

}  // namespace
}  // namespace rjm
