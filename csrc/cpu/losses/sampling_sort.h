// A threaded counting sort of a sampled gradient by class, for the driver.
#pragma once

#include <utility>

#include "../parallel.h"
#include "sampling.h"

namespace rjm {

template <class Real>
class SortedSamples {
 public:
  SortedSamples(const SparseProductCall& call, ParallelFor parallel_for)
      : call_(call),
        // Each part of the rows counts every class, which must stay small beside its slots.
        parts_(std::clamp<int64_t>(call.rows * call.slots / (16 * call.classes), 1, 64)),
        places_(static_cast<size_t>(parts_ * call.classes)),
        starts_(static_cast<size_t>(call.classes + 1)) {
    visit(parallel_for, [](int64_t& count, int64_t, Real) { ++count; });
    int64_t total = 0;
    for (int64_t id = 0; id < call.classes; ++id) {
      for (int64_t part = 0; part < parts_; ++part) {
        total += std::exchange(places_.data()[part * call.classes + id], total);
      }
      starts_.data()[id + 1] = total;
    }
    rows_.reset(new int32_t[static_cast<size_t>(total)]);
    values_.reset(new Real[static_cast<size_t>(total)]);
    visit(parallel_for, [&](int64_t& place, int64_t row, Real value) {
      rows_.get()[place] = static_cast<int32_t>(row);
      values_.get()[place++] = value;
    });
  }

  SamplesByClass view() const { return {starts_.data(), rows_.get(), values_.get()}; }

 private:
  // Calls action(the part's entry of places_ for the class, row, value) for each used slot.
  template <class Action>
  void visit(ParallelFor parallel_for, Action action) {
    parallel_each(parallel_for, parts_, 1, [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        int64_t* const places = places_.data() + part * call_.classes;
        const int64_t end = (part + 1) * call_.rows / parts_;
        for (int64_t row = part * call_.rows / parts_; row < end; ++row) {
          const int32_t* const ids = call_.ids + row * call_.slots;
          const Real* const values = static_cast<const Real*>(call_.values) + row * call_.slots;
          for (int64_t slot = 0, used = used_slots(values, call_.slots); slot < used; ++slot) {
            if (values[slot] != 0) action(places[ids[slot]], row, values[slot]);
          }
        }
      }
    });
  }

  const SparseProductCall& call_;
  const int64_t parts_;
  std::vector<int64_t> places_;  // for each part and class: a count, and then its next place
  std::vector<int64_t> starts_;
  std::unique_ptr<int32_t[]> rows_;
  std::unique_ptr<Real[]> values_;
};

}  // namespace rjm
