// What each instruction set's build of kernel.cpp gives the driver.
#pragma once

#include <cstddef>

#include "../common/call.h"

namespace rjm {

constexpr size_t kScratchAlignment = 64;

constexpr int64_t element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

RJM_INLINE int64_t row_offset(const Call& call, const Strides& strides, int64_t row) {
  if (call.outer == 1) return row * strides.inner;
  return row / call.inner * strides.outer + row % call.inner * strides.inner;
}

// A wide row must hold a whole band, and be long enough to pay for the work on its ends. The more
// a class costs, the sooner it does.
constexpr int64_t kFewestWideClasses = 64;

RJM_INLINE bool has_wide_rows(const Call& call) {
  return call.classes >= kFewestWideClasses * (3 - is_soft(call) - (call.dtype == DType::kFloat64));
}

// One thread's part of a call. Targets are already known to be in range.
struct Task {
  const Call& call;
  double inverse_divisor;
  bool streams;        // write the gradient around the cache
  int64_t begin, end;  // rows
  void* scratch;
  int64_t next_task_bytes;  // from the last row to the logits that this thread reads next, or 0
};

// What Stage::kSums gave for consecutive shards of a call's classes, one shard after another.
struct Partials {
  int64_t shards, shard_classes;
  void* sums;
  void* moments;  // null unless the entropy is asked for
  int64_t* predictions;
};

constexpr int kSumsPlanes = kPlainDistance + 1;

// The last two return the sum of the rows' losses.
struct Kernel {
  const char* name;
  // How many of these rows' targets are not ignored, or -1 if one is out of range.
  int64_t (*count_targets)(const Call&, int64_t begin, int64_t end);
  size_t (*scratch_bytes)(const Call&);
  double (*run)(const Task&);
  // As run, but from the partials in place of the logits, and without the gradient.
  double (*merge)(const Task&, const Partials&);
};

extern const Kernel kBaselineKernel, kAvx2Kernel, kAvx512Kernel, kNeonKernel;

}  // namespace rjm
