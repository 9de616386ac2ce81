// The products of a sampled gradient with a dense factor. Built once for each instruction set.
//
// Each row of a product is a weighted sum of some rows of the factor. It is added up in registers,
// a panel of features at a time, and in the samples' order, so no bit depends on the threads.
#include "sampling.h"
#include "staging.h"

namespace rjm {
namespace {

constexpr int kWidestPanel = 8;  // vectors

// The rows go through the weight a part at a time, so that they share it in the last cache.
constexpr int64_t kWeightPartBytes = 4 << 20;

// Some rows of the factor, and what multiplies each.
template <class T>
struct Terms {
  const T* factor;
  int64_t pitch;
  const int32_t* rows;
  const RealOf<T>* scales;
  int64_t count;
};

// Where a row of sums goes.
template <class T>
struct Destination {
  T* data;
  bool accumulates, streams;
};

// Only a panel of one vector may have fewer than all its lanes.
template <int Vectors, class T, class Out>
RJM_INLINE void sum_panel(const Terms<T>& terms, const Destination<Out>& to, int64_t first,
                          int used_lanes = kLanes<RealOf<T>>) {
  using V = Vec<RealOf<T>>;
  constexpr int lanes = kLanes<RealOf<T>>;
  V sums[Vectors];
#pragma GCC unroll 16
  for (int i = 0; i < Vectors; ++i) {
    sums[i] = to.accumulates ? load_some(to.data + first + i * lanes, used_lanes) : V{};
  }
  for (int64_t term = 0; term < terms.count; ++term) {
    if (terms.scales[term] == 0) continue;  // its row may hold NaNs
    const V scale = Math<V>::splat(terms.scales[term]);
    const T* const row = terms.factor + terms.rows[term] * terms.pitch + first;
#pragma GCC unroll 16
    for (int i = 0; i < Vectors; ++i) {
      sums[i] = fused(scale, load_some(row + i * lanes, used_lanes), sums[i]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Vectors; ++i) {
    Out* const at = to.data + first + i * lanes;
    if (to.streams) {
      stream_bytes(at, Element<Out>::pack(sums[i]));
    } else {
      store_some(at, sums[i], used_lanes);
    }
  }
}

template <int Vectors = kWidestPanel, class T, class Out>
RJM_INLINE void sum_terms(const Terms<T>& terms, const Destination<Out>& to, int64_t features,
                          int64_t first = 0) {
  constexpr int width = Vectors * kLanes<RealOf<T>>;
  for (; first + width <= features; first += width) sum_panel<Vectors>(terms, to, first);
  if (first == features) return;
  if constexpr (Vectors > 1) {
    sum_terms<Vectors / 2>(terms, to, features, first);
  } else {
    sum_panel<1>(terms, to, first, static_cast<int>(features - first));
  }
}

template <class T, class Out>
void sum_by_row(const SparseProductCall& call, SlotsLeft* left, const Range& range) {
  using Real = RealOf<T>;
  const int64_t rows = range.end - range.begin, features = call.features;
  const int32_t* const ids = call.ids + range.begin * call.slots;
  const Real* const values = static_cast<const Real*>(call.values) + range.begin * call.slots;
  Real* const sums = static_cast<Real*>(range.scratch);
  for (int64_t row = 0; row < rows; ++row) {
    left[row] = {row * call.slots, row * call.slots};
    left[row].end += used_slots(values + row * call.slots, call.slots);
  }

  const int64_t part = greater<int64_t>(kWeightPartBytes / (features * int64_t{sizeof(T)}), 1);
  for (int64_t first = 0; first < call.classes; first += part) {
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t begin = left[row].next;
      int64_t end = begin;
      while (end < left[row].end && ids[end] < first + part) ++end;
      if (end == begin && first > 0) continue;
      left[row].next = end;
      const Terms<T> terms{static_cast<const T*>(call.factor), call.factor_pitch, ids + begin,
                           values + begin, end - begin};
      sum_terms(terms, Destination<Real>{sums + row * features, first > 0, false}, features);
    }
  }

  const int32_t only_row = 0;
  const Real one = 1;
  for (int64_t row = 0; row < rows; ++row) {
    Out* const out = static_cast<Out*>(call.out) + (range.begin + row) * call.out_pitch;
    sum_terms<1>(Terms<Real>{sums + row * features, 0, &only_row, &one, 1},
                 Destination<Out>{out, call.accumulates != 0, false}, features);
  }
}

template <class T, class Out>
void sum_by_class(const SparseProductCall& call, const SamplesByClass& samples,
                  const Range& range) {
  const auto is_whole_lines = [](int64_t count) { return count * sizeof(Out) % kLineBytes == 0; };
  const bool streams = kCanStream && range.streams && is_whole_lines(call.features) &&
                       is_whole_lines(call.out_pitch) &&
                       reinterpret_cast<uintptr_t>(call.out) % kLineBytes == 0;
  for (int64_t id = range.begin; id < range.end; ++id) {
    const int64_t begin = samples.starts[id], count = samples.starts[id + 1] - begin;
    if (count == 0 && call.accumulates) continue;
    const Terms<T> terms{static_cast<const T*>(call.factor), call.factor_pitch,
                         samples.rows + begin,
                         static_cast<const RealOf<T>*>(samples.values) + begin, count};
    Out* const out = static_cast<Out*>(call.out) + id * call.out_pitch;
    sum_terms(terms, Destination<Out>{out, call.accumulates != 0, streams}, call.features);
  }
  if (streams) finish_streaming();
}

// Calls action(an element of the factor, an element of the product).
template <class Action>
void with_elements(const SparseProductCall& call, Action action) {
  with_any_element(call.factor_dtype, [&](auto factor) {
    with_element<RealOf<decltype(factor)>>(call.out_dtype, [&](auto out) { action(factor, out); });
  });
}

}  // namespace

template <>
void multiply_by_row<RJM_THIS_INSTRUCTION_SET>(const SparseProductCall& call, SlotsLeft* left,
                                               const Range& range) {
  with_elements(call, [&](auto factor, auto out) {
    sum_by_row<decltype(factor), decltype(out)>(call, left, range);
  });
}

template <>
void multiply_by_class<RJM_THIS_INSTRUCTION_SET>(const SparseProductCall& call,
                                                 const SamplesByClass& samples,
                                                 const Range& range) {
  with_elements(call, [&](auto factor, auto out) {
    sum_by_class<decltype(factor), decltype(out)>(call, samples, range);
  });
}

}  // namespace rjm
