// Floating-point instructions. The approximate ones are as far off as PTX allows them to be.
#include <cfloat>
#include <cmath>

#include "instruction.h"

namespace ptx {
namespace {

struct Half {
  _Float16 value;

  explicit Half(float from) : value(static_cast<_Float16>(from)) {}
  operator float() const { return value; }
};

struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float from) {
    const uint64_t wide = to_bits(from);
    bits = std::isnan(from) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return from_bits<float>(uint32_t{bits} << 16); }
};

float flushed(float x) { return std::fabs(x) < FLT_MIN ? std::copysign(0.0f, x) : x; }

// Two units in the last place up or down, the same way for the same `input`.
float roughened(float exact, float input) {
  if (!std::isnormal(exact)) return exact;
  const bool down = static_cast<uint32_t>(to_bits(input) * 0x9e3779b1u) >> 31;
  const float towards = down ? 0 : std::copysign(FLT_MAX, exact);
  return std::nextafter(std::nextafter(exact, towards), towards);
}

float approximate_exp2(float x) {
  return x == 0 ? 1 : roughened(static_cast<float>(std::exp2(double{x})), x);
}

// The sum of two floats has no error in double that could cross a float.
float add_towards_zero(float a, float b) {
  const float nearest = a + b;
  const bool beyond = std::fabs(nearest) > std::fabs(double{a} + double{b});
  return beyond ? std::nextafter(nearest, 0.0f) : nearest;
}

template <class T>
void define_comparisons(InstructionSet& set, const std::string& type) {
  set.define("setp.eq." + type, [](T a, T b) { return a == b; });
  set.define("setp.ne." + type, [](T a, T b) { return a < b || a > b; });
  set.define("setp.lt." + type, [](T a, T b) { return a < b; });
  set.define("setp.le." + type, [](T a, T b) { return a <= b; });
  set.define("setp.gt." + type, [](T a, T b) { return a > b; });
  set.define("setp.ge." + type, [](T a, T b) { return a >= b; });
  set.define("setp.equ." + type, [](T a, T b) { return !(a < b || a > b); });
  set.define("setp.neu." + type, [](T a, T b) { return !(a == b); });
  set.define("setp.ltu." + type, [](T a, T b) { return !(a >= b); });
  set.define("setp.leu." + type, [](T a, T b) { return !(a > b); });
  set.define("setp.gtu." + type, [](T a, T b) { return !(a <= b); });
  set.define("setp.geu." + type, [](T a, T b) { return !(a < b); });
  set.define("setp.num." + type, [](T a, T b) { return a == a && b == b; });
  set.define("setp.nan." + type, [](T a, T b) { return a != a || b != b; });
  set.define("abs." + type, [](T a) { return to_bits(a) & ~(uint64_t{1} << (8 * sizeof a - 1)); });
}

// There is no plain "add.f32" or "mul.f32": ptxas may contract those, so they have no one result.
template <class T>
void define_arithmetic(InstructionSet& set, const std::string& type) {
  define_comparisons<T>(set, type);
  set.define("add.rn." + type, [](T a, T b) { return a + b; });
  set.define("sub.rn." + type, [](T a, T b) { return a - b; });
  set.define("mul.rn." + type, [](T a, T b) { return a * b; });
  set.define("div.rn." + type, [](T a, T b) { return a / b; });
  set.define("fma.rn." + type, [](T a, T b, T c) { return std::fma(a, b, c); });
  set.define("rcp.rn." + type, [](T a) { return 1 / a; });
  set.define("neg." + type, [](T a) { return -a; });
  set.define("max." + type, [](T a, T b) { return std::fmax(a, b); });
  set.define("min." + type, [](T a, T b) { return std::fmin(a, b); });
  set.define("copysign." + type, [](T sign, T size) { return std::copysign(size, sign); });
  set.define("cvt.rn." + type + ".s32", [](int32_t a) { return T(a); });
  set.define("cvt.rn." + type + ".u32", [](uint32_t a) { return T(a); });
  set.define("cvt.rn." + type + ".s64", [](int64_t a) { return T(a); });
  set.define("cvt.rn." + type + ".u16", [](uint16_t a) { return T(a); });
}

// "setp.lt.f16x2 p|q, a, b" compares the low halves into p, and the high ones into q.
template <class T, class Compare>
void define_pair_comparison(InstructionSet& set, const std::string& opcode, Compare compare) {
  set.add(opcode, Kind::kPlain, [=](const Step& step) {
    step.for_lanes([&](int lane) {
      const uint64_t a = step.in(2)[lane], b = step.in(3)[lane];
      step.out(0)[lane] = compare(from_bits<T>(a), from_bits<T>(b));
      step.out(1)[lane] = compare(from_bits<T>(a >> 16), from_bits<T>(b >> 16));
    });
  });
}

template <class T>
void define_narrow(InstructionSet& set, const std::string& type) {
  define_comparisons<T>(set, type);
  define_pair_comparison<T>(set, "setp.eq." + type + "x2", std::equal_to<float>());
  define_pair_comparison<T>(set, "setp.lt." + type + "x2", std::less<float>());
  set.define("abs." + type + "x2", [](uint32_t pair) { return pair & 0x7fff7fff; });
  const auto max = [](T a, T b) { return T(std::fmax(float{a}, float{b})); };
  set.define("max." + type, max);
  set.define("max." + type + "x2", [=](uint32_t a, uint32_t b) {
    return to_bits(max(from_bits<T>(a >> 16), from_bits<T>(b >> 16))) << 16 |
           to_bits(max(from_bits<T>(a), from_bits<T>(b)));
  });
  set.define("cvt.f32." + type, [](T a) { return float(a); });
  set.define("cvt.f64." + type, [](T a) { return double{float(a)}; });
  set.define("cvt.rn." + type + ".f32", [](float a) { return T(a); });
  set.define("cvt.rn." + type + "x2.f32",
             [](float high, float low) { return to_bits(T(high)) << 16 | to_bits(T(low)); });
}

}  // namespace

void define_float_arithmetic(InstructionSet& set) {
  define_arithmetic<float>(set, "f32");
  define_arithmetic<double>(set, "f64");
  define_narrow<Half>(set, "f16");
  define_narrow<BFloat16>(set, "bf16");
  set.define("cvt.f64.f32", [](float a) { return double{a}; });
  set.define("cvt.rn.f32.f64", [](double a) { return static_cast<float>(a); });
  set.define("cvt.rpi.f64.f64", [](double a) { return std::ceil(a); });
  set.define("add.rz.f32", [](float a, float b) { return add_towards_zero(a, b); });
  set.define("abs.ftz.f32", [](float a) { return std::fabs(flushed(a)); });
  set.define("fma.rn.ftz.f32", [](float a, float b, float c) {
    return flushed(std::fma(flushed(a), flushed(b), flushed(c)));
  });
  set.define("ex2.approx.f32", [](float a) { return approximate_exp2(a); });
  set.define("ex2.approx.ftz.f32", [](float a) { return flushed(approximate_exp2(flushed(a))); });
  set.define("div.full.f32", [](float a, float b) { return b == 1 ? a : roughened(a / b, b); });
  set.define("rcp.approx.ftz.f32", [](float a) { return flushed(roughened(1 / flushed(a), a)); });
  set.define("rsqrt.approx.ftz.f32",
             [](float a) { return roughened(1 / std::sqrt(flushed(a)), a); });
  // It sees and gives only the upper 32 bits.
  set.define("rcp.approx.ftz.f64", [](uint64_t a) {
    constexpr uint64_t kUpper = ~uint64_t{UINT32_MAX};
    return to_bits(1 / from_bits<double>(a & kUpper)) & kUpper;
  });
}

}  // namespace ptx
