// The records of the sampled gradient, and what each instruction set gives their driver.
// rjm_fast/_backends/sampling.py says what each array holds. Pitches count elements.
#pragma once

#include "calls.h"

namespace rjm {

struct SamplingCall {
  const void* grad;
  const double* draws;
  int32_t* ids;
  void* values;  // reals

  DType dtype;
  int64_t rows, classes, pitch, slots;
};

struct SparseProductCall {
  const int32_t* ids;
  const void* values;  // reals
  const void* factor;
  void* out;

  DType factor_dtype, out_dtype;
  int64_t rows, classes, features, slots, factor_pitch, out_pitch;
  int64_t transposed, accumulates;
};

// The samples in the order of their classes, and within a class in the order of their rows.
struct SamplesByClass {
  const int64_t* starts;  // of each class's samples, and then the end of the last
  const int32_t* rows;
  const void* values;
};

// The number of slots up to the last that is used.
template <class Real>
static int64_t used_slots(const Real* values, int64_t slots) {
  constexpr int run = 64;
  for (; slots >= run; slots -= run) {
    int used = 0;
    for (int i = 0; i < run; ++i) used |= values[slots - run + i] != 0;
    if (used) break;
  }
  while (slots > 0 && values[slots - 1] == 0) --slots;
  return slots;
}

// The sampler keeps the running sum at the end of each block of this many classes.
constexpr int kSamplingBlock = 64;

// The range is of rows, and its scratch has a double for each block.
template <InstructionSet>
void sample_rows(const SamplingCall&, const Range&);

// The slots of a row that are still to be multiplied.
struct SlotsLeft {
  int64_t next, end;
};

// The range is of rows. For each, there is a SlotsLeft, and its scratch has a real a feature.
template <InstructionSet>
void multiply_by_row(const SparseProductCall&, SlotsLeft*, const Range&);

// The range is of classes.
template <InstructionSet>
void multiply_by_class(const SparseProductCall&, const SamplesByClass&, const Range&);

}  // namespace rjm
