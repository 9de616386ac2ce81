// Picks the kernel for a call. Built once for each instruction set.
#include "kernel.h"

#include "few_classes.h"
#include "merge.h"
#include "row_tiles.h"
#include "short_rows.h"
#include "wide_rows.h"

namespace rjm {
namespace {

struct Instance {
  size_t (*scratch_bytes)(const Call&);
  double (*run)(const Task&);
};

template <class Body>
constexpr Instance instance_of() {
  return {Body::scratch_bytes, [](const Task& task) { return Body(task).run(); }};
}

template <class T, bool Soft, bool Capped>
Instance pick_layout(const Call& call) {
  if constexpr (!Soft && !Capped && sizeof(RealOf<T>) == sizeof(float)) {
    if (suits_few_classes(call)) return instance_of<FewClasses>();
    if (suits_short_rows(call)) return instance_of<ShortRows<T>>();
  }
  return suits_wide_rows(call) ? instance_of<WideRows<T, Soft, Capped>>()
                               : instance_of<RowTiles<RealOf<T>, Soft, Capped>>();
}

template <class T>
Instance pick_options(const Call& call) {
  if (call.softcap > 0) {
    return is_soft(call) ? pick_layout<T, true, true>(call) : pick_layout<T, false, true>(call);
  }
  return is_soft(call) ? pick_layout<T, true, false>(call) : pick_layout<T, false, false>(call);
}

Instance pick(const Call& call) {
  switch (call.dtype) {
    case DType::kFloat64:
      return pick_options<double>(call);
    case DType::kFloat16:
      return pick_options<Half>(call);
    case DType::kBFloat16:
      return pick_options<BFloat16>(call);
    default:
      return pick_options<float>(call);
  }
}

int64_t count_targets(const Call& call, int64_t begin, int64_t end) {
  int64_t ignored = 0, bad = 0;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t target = call.targets[row], skip = target == call.ignore_index;
    ignored += skip;
    bad |= (static_cast<uint64_t>(target) >= static_cast<uint64_t>(call.class_total)) & ~skip;
  }
  return bad != 0 ? -1 : end - begin - ignored;
}

size_t scratch_bytes(const Call& call) { return pick(call).scratch_bytes(call); }

double run(const Task& task) { return pick(task.call).run(task); }

double merge(const Task& task, const Partials& partials) {
  return task.call.dtype == DType::kFloat64 ? Merge<double>(task, partials).run()
                                            : Merge<float>(task, partials).run();
}

}  // namespace

#if defined(RJM_AVX512)
const Kernel kAvx512Kernel{"avx512", count_targets, scratch_bytes, run, merge};
#elif defined(RJM_AVX2)
const Kernel kAvx2Kernel{"avx2", count_targets, scratch_bytes, run, merge};
#elif defined(RJM_NEON)
const Kernel kNeonKernel{"neon", count_targets, scratch_bytes, run, merge};
#else
const Kernel kBaselineKernel{"baseline", count_targets, scratch_bytes, run, merge};
#endif

}  // namespace rjm
