// The records of the binary and distillation losses, and what each instruction set gives their
// driver. rjm_fast/_backends/records.py packs the records field for field, and rjm_fast/_losses
// says what each array holds. Addresses come first, and strides count elements.
#pragma once

#include "../kernel.h"

namespace rjm {

// Beside the four of DType: bool and uint8, which only the binary loss takes.
constexpr DType kByte{4};

enum BinaryOperand {
  kLogits,
  kTarget,
  kWeight,
  kPositiveWeight,
  kGradOutputs,  // one an element, in place of the number
  kLosses,
  kGrad,
  kBinaryOperands,
};

struct BinaryCall {
  void* operands[kBinaryOperands];  // null where absent
  void* reduced_loss;
  // For each operand: its dtype, its rank, and the size and stride of each dimension, the fastest
  // first. All count the elements in one order, and start again when their dimensions run out.
  const int64_t* layout;
  int64_t count;
  double divisor, grad_output;
};

struct DistillationCall {
  const void* logits;
  const void* teacher_logits;
  const bool* mask;
  const void* sample_weight;
  const void* grad_outputs;  // one a row, in place of the number
  void* losses;
  void* reduced_loss;
  void* row_loss;
  void* entropy;
  void* grad;

  DType dtype, teacher_dtype;
  int64_t outer, classes, inner;
  Strides strides, teacher_strides, grad_strides;

  double q, jsd_beta, temperature, divisor, grad_output;
  double logit_scale, softcap, teacher_logit_scale, teacher_softcap;
};

enum class InstructionSet { kAvx512, kAvx2, kNeon, kBaseline };

#if defined(RJM_AVX512)
#define RJM_THIS_INSTRUCTION_SET InstructionSet::kAvx512
#elif defined(RJM_AVX2)
#define RJM_THIS_INSTRUCTION_SET InstructionSet::kAvx2
#elif defined(RJM_NEON)
#define RJM_THIS_INSTRUCTION_SET InstructionSet::kNeon
#else
#define RJM_THIS_INSTRUCTION_SET InstructionSet::kBaseline
#endif

// One thread's part of a call: elements of the binary loss, or rows.
struct Range {
  int64_t begin, end;
  bool streams;  // write the results around the cache
  void* scratch;
};

// Each returns the sum of the range's losses.
template <InstructionSet>
double binary_loss(const BinaryCall&, const Range&);
template <InstructionSet>
double distillation_loss(const DistillationCall&, const Range&);

template <InstructionSet>
size_t distillation_scratch_bytes(const DistillationCall&, const Range&);

}  // namespace rjm
