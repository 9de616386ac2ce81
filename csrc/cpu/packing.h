// Long rows whose classes are not adjacent are copied, a few at a time, to where they are. Then
// the kernel for wide rows takes them.
#pragma once

#include "parallel.h"

namespace rjm {

// With shorter runs of adjacent rows, most of a tile's lanes would idle.
constexpr int64_t kRowsPerTile = 32;

// Whether a cache line holds one class of several rows, rather than several classes of one.
inline bool interleaves_rows(const Strides& strides) {
  return strides.inner != 0 && strides.inner < strides.classes;
}

inline bool suits_packing(const Call& call) {
  const bool adjacent = call.logit_strides.classes == 1;
  if (!has_wide_rows(call)) return false;
  if (!adjacent) return call.logit_strides.inner != 1 || call.inner < kRowsPerTile;
  return (call.grad != nullptr && call.grad_strides.classes != 1) ||
         (call.probabilities != nullptr && call.probability_strides.classes != 1);
}

// The rows [first, first + count) of one tensor, with adjacent classes.
class PackedRows {
 public:
  static constexpr int64_t kMostRows = 16;

  PackedRows(const Call& call, DType dtype, int64_t most_rows)
      : call_(call),
        size_(element_bytes(dtype)),
        // An odd number of cache lines, so that rows do not compete for the same cache sets.
        pitch_(((call.classes * size_ + 63) / 64 | 1) * 64 / size_),
        memory_(new_scratch(static_cast<size_t>(most_rows * pitch_ * size_))) {}

  void select(int64_t first, int64_t count) {
    first_ = first;
    count_ = count;
  }

  // As a whole tensor, of which only the selected rows exist.
  Strides strides() const { return {call_.inner * pitch_, 1, pitch_}; }
  void* origin() const {
    const auto before = static_cast<uintptr_t>(first_ * pitch_ * size_);
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory_.get()) - before);
  }

  void read(const void* tensor, const Strides& strides) {
    for_each_element(const_cast<void*>(tensor), strides,
                     [](auto& here, auto& there) { here = there; });
  }

  void write(void* tensor, const Strides& strides) {
    for_each_element(tensor, strides, [](auto& here, auto& there) { there = here; });
  }

 private:
  template <class Visit>
  void for_each_element(void* tensor, const Strides& strides, Visit visit) {
    if (size_ == 2) return for_each(static_cast<uint16_t*>(tensor), strides, visit);
    if (size_ == 4) return for_each(static_cast<float*>(tensor), strides, visit);
    for_each(static_cast<double*>(tensor), strides, visit);
  }

  template <class T, class Visit>
  void for_each(T* tensor, const Strides strides, Visit visit) {
    const int64_t classes = call_.classes, step = strides.classes;
    // Interleaved rows take turns, so that each cache line is fetched once.
    const int64_t turn = !interleaves_rows(strides) ? classes : step <= 64 ? 128 : 8;
    T* rows[kMostRows];
    for (int64_t row = 0; row < count_; ++row) {
      rows[row] = tensor + row_offset(call_, strides, first_ + row);
    }
    for (int64_t begin = 0; begin < classes; begin += turn) {
      const int64_t end = std::min(classes, begin + turn);
      for (int64_t row = 0; row < count_; ++row) {
        T* const __restrict here = static_cast<T*>(memory_.get()) + row * pitch_;
        T* const __restrict there = rows[row];
#pragma GCC unroll 4
        for (int64_t c = begin; c < end; ++c) visit(here[c], there[c * step]);
      }
    }
  }

  const Call& call_;
  const int64_t size_, pitch_;
  const Scratch memory_;
  int64_t first_ = 0, count_ = 0;
};

// Adds up run(task), for tasks on packed copies of this one's rows.
template <class Run>
double run_packed(const Task& task, Run run) {
  const Call& call = task.call;
  const bool packs_logits = call.logit_strides.classes != 1;
  const bool packs_grad = call.grad != nullptr && call.grad_strides.classes != 1;
  const bool packs_given = call.probabilities != nullptr && call.probability_strides.classes != 1;
  const int64_t most_logits = interleaves_rows(call.logit_strides) ? 1 << 20 : 1 << 14;
  const int64_t together =
      std::min(std::clamp<int64_t>(most_logits / call.classes, 1, PackedRows::kMostRows),
               task.end - task.begin);
  // The gradient is written over the packed logits.
  PackedRows logits(call, call.dtype, packs_logits || packs_grad ? together : 0);
  PackedRows given(call, call.probability_dtype, packs_given ? together : 0);

  double total = 0;
  for (int64_t first = task.begin; first < task.end; first += together) {
    const int64_t count = std::min(together, task.end - first);
    logits.select(first, count);
    given.select(first, count);
    Call packed = call;
    if (packs_logits) {
      logits.read(call.logits, call.logit_strides);
      packed.logits = logits.origin();
      packed.logit_strides = logits.strides();
    }
    if (packs_given) {
      given.read(call.probabilities, call.probability_strides);
      packed.probabilities = given.origin();
      packed.probability_strides = given.strides();
    }
    if (packs_grad) {
      packed.grad = logits.origin();
      packed.grad_strides = logits.strides();
    }
    const bool streams = task.streams && !packs_grad;
    total += run({packed, task.inverse_divisor, streams, first, first + count, nullptr, 0});
    if (packs_grad) logits.write(call.grad, call.grad_strides);
  }
  return total;
}

}  // namespace rjm
