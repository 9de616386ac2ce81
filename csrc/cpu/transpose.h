// Transposes of floats, built from quads: runs of four lanes, within which shuffles are cheapest.
#pragma once

#include "band.h"

namespace rjm {
namespace {

// Within each quad of lanes, alternates runs of `Run` lanes from a and b, starting at `From`.
template <int Run, int From, int... Lane>
RJM_INLINE Floats interleave(Floats a, Floats b, LaneList<Lane...>) {
  return shuffle<(Lane / 4 * 4 + From + (Run == 1 ? Lane % 4 / 2 : Lane % 2) +
                  Lane / Run % 2 * kLanes<float>)...>(a, b);
}

// Transposes each 4 x 4 block that the four vectors' quads make.
RJM_INLINE void transpose_quads(Floats (&v)[4]) {
  const AllLanes<kLanes<float>> lanes;
  const Floats low01 = interleave<1, 0>(v[0], v[1], lanes);
  const Floats high01 = interleave<1, 2>(v[0], v[1], lanes);
  const Floats low23 = interleave<1, 0>(v[2], v[3], lanes);
  const Floats high23 = interleave<1, 2>(v[2], v[3], lanes);
  v[0] = interleave<2, 0>(low01, low23, lanes);
  v[1] = interleave<2, 2>(low01, low23, lanes);
  v[2] = interleave<2, 0>(high01, high23, lanes);
  v[3] = interleave<2, 2>(high01, high23, lanes);
}

// Each quad takes its lanes A and B from a, and C and D from b: one instruction on x86.
template <int A, int B, int C, int D, int... Lane>
RJM_INLINE Floats two_of_each(Floats a, Floats b, LaneList<Lane...>) {
  constexpr int picks[] = {A, B, C + kLanes<float>, D + kLanes<float>};
  return shuffle<(Lane / 4 * 4 + picks[Lane % 4])...>(a, b);
}

// Each quad takes four elements, numbered through the same quad of v[0], v[1] and so on.
template <int A, int B, int C, int D>
RJM_INLINE Floats pick_four(const Floats* v) {
  const AllLanes<kLanes<float>> lanes;
  return two_of_each<0, 2, 0, 2>(two_of_each<A % 4, A % 4, B % 4, B % 4>(v[A / 4], v[B / 4], lanes),
                                 two_of_each<C % 4, C % 4, D % 4, D % 4>(v[C / 4], v[D / 4], lanes),
                                 lanes);
}

// Transposes the matrices that run, row by row, through the same quad of from[0], from[1] and so
// on.
template <int Rows, int Columns, int... Vector>
RJM_INLINE void transpose(const Floats* from, Floats* to, LaneList<Vector...>) {
  static_assert(Rows * Columns == 4 * sizeof...(Vector));
  constexpr auto source = [](int at) { return at % Rows * Columns + at / Rows; };
  ((to[Vector] = pick_four<source(4 * Vector), source(4 * Vector + 1), source(4 * Vector + 2),
                           source(4 * Vector + 3)>(from)),
   ...);
}

constexpr int kQuads = kLanes<float> / 4;

// Combines the lanes within each quad of four vectors. Lane k of each quad has vector k's result.
template <class Combine>
RJM_INLINE Floats fold_within_quads(Band<Floats, 4> v, Combine combine) {
  const AllLanes<kLanes<float>> lanes;
  const auto halve = [&](Floats a, Floats b) RJM_LAMBDA {
    return combine(interleave<1, 0>(a, b, lanes), interleave<1, 2>(a, b, lanes));
  };
  const Floats low = halve(v.part[0], v.part[1]), high = halve(v.part[2], v.part[3]);
  return combine(interleave<2, 0>(low, high, lanes), interleave<2, 2>(low, high, lanes));
}

template <int From, int... Lane>
RJM_INLINE Floats every_other_quad(Floats a, Floats b, LaneList<Lane...>) {
  return shuffle<(Lane / 4 * 8 + 4 * From + Lane % 4)...>(a, b);
}

// Combines the quads of each of kQuads vectors. Quad k has vector k's result.
template <int Count = kQuads, class Combine>
RJM_INLINE Floats fold_across_quads(const Floats* v, Combine combine) {
  if constexpr (Count == 1) {
    return *v;
  } else {
    const AllLanes<kLanes<float>> lanes;
    const Floats a = fold_across_quads<Count / 2>(v, combine);
    const Floats b = fold_across_quads<Count / 2>(v + Count / 2, combine);
    return combine(every_other_quad<0>(a, b, lanes), every_other_quad<1>(a, b, lanes));
  }
}

}  // namespace
}  // namespace rjm
