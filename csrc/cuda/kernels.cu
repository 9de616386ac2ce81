// Instantiates and launches the kernels for the element type RJM_DTYPE.
#include <algorithm>
#include <tuple>

#include "kernels.h"
#include "row_kernel.h"
#include "row_tiles.h"
#include "wide_rows.h"

namespace rjm {
namespace {

// In the order of DType.
using Elements = std::tuple<float, double, __half, __nv_bfloat16>;
using Logit = std::tuple_element_t<static_cast<size_t>(DType::RJM_DTYPE), Elements>;
using Args = KernelArgs<RealOf<Logit>>;
using Kernel = void (*)(Args);

constexpr int kSharedBytesWithoutAsking = 48 << 10;

Kernel row_kernel_for(const LaunchConfig& config) {
  using Variant = LossVariant;
  constexpr Variant kSmoothed = sizeof(Logit) == 8 ? Variant::kSoft : Variant::kSmoothed;
  // In the order of LossVariant.
  const Kernel wide[] = {
      row_kernel<WideRows<Logit, Variant::kPlain>>, row_kernel<WideRows<Logit, Variant::kCapped>>,
      row_kernel<WideRows<Logit, Variant::kSoft>>, row_kernel<WideRows<Logit, kSmoothed>>};
  const Kernel tiles[] = {row_kernel<RowTiles<Logit, Variant::kPlain>>,
                          row_kernel<RowTiles<Logit, Variant::kCapped>>,
                          row_kernel<RowTiles<Logit, Variant::kSoft>>};
  return (config.mapping == RowMapping::kWideRows ? wide : tiles)[static_cast<int>(config.variant)];
}

Args make_args(const Call& call, const LaunchConfig& config) {
  using Real = RealOf<Logit>;
  // The host cannot read these two; current_constants does.
  Call numbers = call;
  numbers.q_at = numbers.ce_weight_at = nullptr;
  return {call, config, SplitKPhase::kUnsplit, make_constants<Real>(numbers),
          static_cast<Real>(call.grad_output)};
}

}  // namespace

template <DType Type>
void Kernels<Type>::probe() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, count_kernel<RealOf<Logit>>), "loading the kernels");
}

template <DType Type>
void Kernels<Type>::launch(const Call& call, const LaunchConfig& config, const DeviceLimits& limits,
                           cudaStream_t stream) {
  Args args = make_args(call, config);
  const auto start = [&](Kernel kernel, int blocks, int threads, int shared_bytes) {
    void* arguments[] = {&args};
    check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(threads),
                           arguments, shared_bytes, stream),
          "launching a kernel");
  };

  const Kernel rows = row_kernel_for(config);
  if (config.shared_bytes > kSharedBytesWithoutAsking) {
    // Always the device's limit, so that one host thread never lowers it under another.
    check(cudaFuncSetAttribute(rows, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               limits.shared_bytes),
          "raising the limit on shared memory");
  }
  if (config.splits > 1 && call.stage != Stage::kBackward) {
    args.phase = SplitKPhase::kPartials;
    start(rows, config.blocks, config.threads, config.shared_bytes);
    args.phase = SplitKPhase::kCombine;
  } else if (config.divisor_partials + config.loss_partials > 0) {
    const int threads = std::min(kBatchThreads, limits.block_threads);
    start(count_kernel<RealOf<Logit>>, std::max(config.divisor_partials, 1), threads,
          scratch_bytes(threads));
  }
  start(rows, config.blocks, config.threads, config.shared_bytes);
}

template struct Kernels<DType::RJM_DTYPE>;

}  // namespace rjm
