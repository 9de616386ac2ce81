// The binary loss and its gradient, in one pass. Built once for each instruction set.
//
// With r = exp(-|z| / 2), the odds against the likelier label are r^2. Its probability has the root
// 1 / n and the other's r / n, where n = sqrt(1 + r^2). So nothing overflows or cancels in
//
//   loss = likely_share * r^2 / (n * (1 + n)) + unlikely_share * (1 - r / n),
//   dloss / d|z| = (unlikely_share - likely_share * r) * r / (2 * n^3).
#include "staging.h"

namespace rjm {
namespace {

// Elements that are staged together. All the operands' blocks fit the first cache.
constexpr int kBlock = 512;

// Where an operand keeps each element: see BinaryCall::layout.
struct Operand {
  void* data;
  DType dtype;
  int64_t rank;
  const int64_t* dimensions;

  RJM_INLINE int64_t size(int64_t dimension) const { return dimensions[2 * dimension]; }
  RJM_INLINE int64_t stride(int64_t dimension) const { return dimensions[2 * dimension + 1]; }

  RJM_INLINE int64_t offset(int64_t index, int64_t first_dimension = 0) const {
    int64_t sum = 0;
    for (int64_t dimension = first_dimension; dimension < rank && index > 0; ++dimension) {
      sum += index % size(dimension) * stride(dimension);
      index /= size(dimension);
    }
    return sum;
  }

  // Calls move(offset in the tensor, offset in the block, length) for each evenly spaced run.
  template <class Move>
  RJM_INLINE void for_each_run(int64_t first, int count, Move move) const {
    const int64_t length = size(0), runs = rank > 1 ? size(1) : 1, step = rank > 1 ? stride(1) : 0;
    int64_t run = first / length, within = first % length;
    int64_t start = offset(run, 1), runs_left = runs - run % runs;
    for (int done = 0; done < count; within = 0) {
      const int taken = static_cast<int>(lesser<int64_t>(count - done, length - within));
      move(start + within * stride(0), done, taken);
      done += taken;
      start += step;
      ++run;
      if (--runs_left == 0) start = offset(run, 1), runs_left = runs;
    }
  }
};

template <class Real>
class BinaryLoss {
  static constexpr int kParts = 2;
  using V = Band<Vec<Real>, kParts>;
  using M = Math<V>;
  static constexpr DType kRealDType = sizeof(Real) == 8 ? DType::kFloat64 : DType::kFloat32;

 public:
  BinaryLoss(const BinaryCall& call, const Range& range)
      : range_(range),
        grad_output_(static_cast<Real>(call.grad_output)),
        inverse_divisor_(inverse_of<Real>(call.divisor)) {
    const int64_t* layout = call.layout;
    for (int name = 0; name < kBinaryOperands; ++name) {
      operands_[name] = {call.operands[name], static_cast<DType>(layout[0]), layout[1], layout + 2};
      layout += 2 + 2 * layout[1];
    }
  }

  double run() {
    WideSum<Real> total{};
    for (int64_t first = range_.begin; first < range_.end; first += kBlock) {
      const int count = static_cast<int>(lesser<int64_t>(kBlock, range_.end - first));
      total.add(add_parts(compute(first, count)));
      write(kLosses, first, count);
      write(kGrad, first, count);
    }
    if (range_.streams) finish_streaming();
    return total.total();
  }

 private:
  // exp(-x / 2), with the rounding of its argument put back, which grows with x.
  static RJM_INLINE V root_of_odds(V x) {
    constexpr double ln2 = 0.6931471805599453;
    constexpr double ln2_rest = 2.3190468138462996e-17 + (ln2 - static_cast<Real>(ln2));
    const V half = smaller(splat<V>(2000), x) * splat<V>(-0.5), power = half * splat<V>(kLog2E);
    const V lost = M::fma(power, splat<V>(-ln2_rest), M::fma(power, splat<V>(-ln2), half));
    const V rough = M::exp2(power);
    return M::fma(rough, lost, rough);
  }

  // Stages the block's losses and gradient, and returns the sum of the losses.
  V compute(int64_t first, int count) {
    const Real *logits = read(kLogits, first, count), *targets = read(kTarget, first, count);
    const Real* complements = read_complements(first, count);
    const Real* weights = read(kWeight, first, count);
    const Real* positive_weights = read(kPositiveWeight, first, count);
    const Real* grad_outputs = read(kGradOutputs, first, count);
    const V one = splat<V>(1), half_inverse = splat<V>(inverse_divisor_ / 2);
    const V grad_output = M::splat(grad_output_);
    const char *next_logits = ahead(kLogits, first), *next_targets = ahead(kTarget, first);
    const int64_t logit_bytes = element_bytes(operands_[kLogits].dtype);
    const int64_t target_bytes = element_bytes(operands_[kTarget].dtype);
    V sum{};
    for (int at = 0; at < count; at += V::kSize) {
      prefetch<sizeof(V)>(next_logits, at * logit_bytes);
      prefetch<sizeof(V)>(next_targets, at * target_bytes);
      const auto from = [at](const Real* block)
                            RJM_LAMBDA { return load_band<kParts>(block + at); };
      const V logit = from(logits), root = root_of_odds(M::abs(logit)), odds = root * root;
      const V norm = M::sqrt(one + odds), inverse = one / M::fma(norm, norm, norm);
      const V inverse_norm = M::fma(norm, inverse, inverse), unlikely_root = root * inverse_norm;

      V positive = from(targets);
      V negative = complements != nullptr ? from(complements) : one - positive;
      if (positive_weights != nullptr) positive *= from(positive_weights);
      const auto leans_negative = logit < V{};
      const V likely = choose(leans_negative, negative, positive);
      const V unlikely = choose(leans_negative, positive, negative);
      V loss = M::fma(likely, odds * inverse, unlikely * (one - unlikely_root));
      V slope = M::fma(-likely, root, unlikely) * unlikely_root * (inverse_norm * inverse_norm);
      if (weights != nullptr) loss *= from(weights), slope *= from(weights);
      slope *= (grad_outputs != nullptr ? from(grad_outputs) : grad_output) * half_inverse;
      store_band(staged_[kLosses] + at, loss);
      store_band(staged_[kGrad] + at, choose(leans_negative, -slope, slope));
      if (count - at < V::kSize) loss = load_lanes<kParts>(staged_[kLosses] + at, count - at);
      sum += loss;
    }
    return sum;
  }

  // What a later block will read, if the operand is dense.
  RJM_INLINE const char* ahead(BinaryOperand name, int64_t first) const {
    const Operand& operand = operands_[name];
    const int64_t later = operand.offset(lesser(first + 2 * kBlock, range_.end - 1));
    return static_cast<const char*>(operand.data) + later * element_bytes(operand.dtype);
  }

  // Returns the block as whole bands of reals, or null if the operand is absent.
  RJM_NOINLINE const Real* read(BinaryOperand name, int64_t first, int count) {
    const Operand operand = operands_[name];
    if (operand.data == nullptr) return nullptr;
    const bool adjacent = operand.stride(0) == 1 && count % V::kSize == 0 &&
                          first % operand.size(0) + count <= operand.size(0);
    if (adjacent && operand.dtype == kRealDType) {
      return static_cast<const Real*>(operand.data) + operand.offset(first);
    }
    Real* const block = staged_[name];
    const int64_t stride = operand.stride(0);
    with_source(operand.data, operand.dtype, [&](auto* data) RJM_LAMBDA {
      operand.for_each_run(first, count, [&](int64_t offset, int at, int length) RJM_LAMBDA {
        read_run(data + offset, stride, length, block + at);
      });
    });
    store_band(block + count, V{});
    return block;
  }

  // 1 - target, where narrowing it first would round a float64 target near 1 to 1.
  const Real* read_complements(int64_t first, int count) {
    const Operand& target = operands_[kTarget];
    if (target.dtype != DType::kFloat64 || kRealDType == DType::kFloat64) return nullptr;
    target.for_each_run(first, count, [&](int64_t offset, int at, int length) RJM_LAMBDA {
      const double* from = static_cast<const double*>(target.data) + offset;
      for (int k = 0; k < length; ++k) {
        complements_[at + k] = static_cast<Real>(1 - from[k * target.stride(0)]);
      }
    });
    store_band(complements_ + count, V{});
    return complements_;
  }

  RJM_NOINLINE void write(BinaryOperand name, int64_t first, int count) {
    const Operand operand = operands_[name];
    if (operand.data == nullptr) return;
    with_destination<Real>(operand.data, operand.dtype, [&](auto* data) RJM_LAMBDA {
      operand.for_each_run(first, count, [&](int64_t offset, int at, int length) RJM_LAMBDA {
        write_run(staged_[name] + at, length, data + offset, operand.stride(0), range_.streams);
      });
    });
  }

  const Range range_;
  const Real grad_output_, inverse_divisor_;
  Operand operands_[kBinaryOperands];
  alignas(kLineBytes) Real staged_[kBinaryOperands][kBlock + V::kSize];
  alignas(kLineBytes) Real complements_[kBlock + V::kSize];
};

}  // namespace

template <InstructionSet>
double binary_loss(const BinaryCall& call, const Range& range) {
  return static_cast<DType>(call.layout[0]) == DType::kFloat64
             ? BinaryLoss<double>(call, range).run()
             : BinaryLoss<float>(call, range).run();
}

template double binary_loss<RJM_THIS_INSTRUCTION_SET>(const BinaryCall&, const Range&);

}  // namespace rjm
