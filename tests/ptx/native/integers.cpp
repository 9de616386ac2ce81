// Integer and predicate instructions. Arithmetic wraps, so it is done on 64 unsigned bits.
#include <algorithm>

#include "instruction.h"

namespace ptx {
namespace {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

// Those whose low bits depend on neither the width nor the sign.
void define_wrapping(InstructionSet& set, const std::string& type) {
  set.define("add." + type, [](u64 a, u64 b) { return a + b; });
  set.define("sub." + type, [](u64 a, u64 b) { return a - b; });
  set.define("neg." + type, [](u64 a) { return -a; });
  set.define("mul.lo." + type, [](u64 a, u64 b) { return a * b; });
  set.define("mad.lo." + type, [](u64 a, u64 b, u64 c) { return a * b + c; });
}

void define_bitwise(InstructionSet& set, const std::string& type) {
  set.define("and." + type, [](u64 a, u64 b) { return a & b; });
  set.define("or." + type, [](u64 a, u64 b) { return a | b; });
  set.define("xor." + type, [](u64 a, u64 b) { return a ^ b; });
  set.define("not." + type, [](u64 a) { return ~a; });
  set.define("shl." + type, [](u64 a, u32 by) { return by < 64 ? a << by : 0; });
}

template <class T>
void define_typed(InstructionSet& set, const std::string& type) {
  define_wrapping(set, type);
  // A GPU gives some value for a division by zero, and compilers do hoist such divisions.
  set.define("div." + type, [](T a, T b) { return b == 0 ? T(-1) : T(a / b); });
  set.define("rem." + type, [](T a, T b) { return b == 0 ? T(-1) : T(a % b); });
  set.define("min." + type, [](T a, T b) { return std::min(a, b); });
  set.define("max." + type, [](T a, T b) { return std::max(a, b); });
  set.define("shr." + type,
             [](T a, u32 by) { return by < kBits<T> ? T(a >> by) : T(a >> (kBits<T> - 1) >> 1); });
  set.define("setp.eq." + type, [](T a, T b) { return a == b; });
  set.define("setp.ne." + type, [](T a, T b) { return a != b; });
  set.define("setp.lt." + type, [](T a, T b) { return a < b; });
  set.define("setp.le." + type, [](T a, T b) { return a <= b; });
  set.define("setp.gt." + type, [](T a, T b) { return a > b; });
  set.define("setp.ge." + type, [](T a, T b) { return a >= b; });
  if constexpr (sizeof(T) < 8) {
    set.define("mul.wide." + type, [](T a, T b) { return u64(a) * u64(b); });
    set.define("mad.wide." + type, [](T a, T b, u64 c) { return u64(a) * u64(b) + c; });
    set.define("mul.hi." + type, [](T a, T b) { return u64(a) * u64(b) >> kBits<T>; });
  }
  set.define("bfe." + type, [](T a, u32 start, u32 length) {
    return T(T(u64(a) << (kBits<T> - start - length)) >> (kBits<T> - length));
  });
  // The source is extended by its own sign. Whoever reads the result cuts it to size.
  for (const char* to : {"s16", "u16", "s32", "u32", "s64", "u64"}) {
    set.define(std::string("cvt.") + to + "." + type, [](T a) { return a; });
  }
}

}  // namespace

void define_integer_arithmetic(InstructionSet& set) {
  define_typed<int16_t>(set, "s16");
  define_typed<int32_t>(set, "s32");
  define_typed<int64_t>(set, "s64");
  define_typed<u16>(set, "u16");
  define_typed<u32>(set, "u32");
  define_typed<u64>(set, "u64");
  define_bitwise(set, "pred");
  for (const std::string width : {"16", "32", "64"}) {
    define_bitwise(set, "b" + width);
    set.alias("setp.eq.b" + width, "setp.eq.u" + width);
    set.alias("setp.ne.b" + width, "setp.ne.u" + width);
  }
  set.define("popc.b32", [](uint32_t a) { return __builtin_popcount(a); });
  set.define("brev.b32", [](u32 a) {
    u32 reversed = 0;
    for (int bit = 0; bit < 32; ++bit) reversed |= (a >> bit & 1) << (31 - bit);
    return reversed;
  });
  set.define("bfind.shiftamt.u32", [](u32 a) { return a == 0 ? -1 : __builtin_clz(a); });
  set.define("shf.r.wrap.b32",
             [](u32 low, u32 high, u32 by) { return (u64{high} << 32 | low) >> (by % 32); });
  set.define("shf.l.wrap.b32",
             [](u32 low, u32 high, u32 by) { return (u64{high} << 32 | low) << (by % 32) >> 32; });
  set.define("prmt.b32", [](u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int k = 0; k < 4; ++k, selectors >>= 4) {
      const auto byte = static_cast<int8_t>((u64{high} << 32 | low) >> 8 * (selectors & 7));
      result |= u32{static_cast<uint8_t>(selectors & 8 ? byte >> 7 : byte)} << 8 * k;
    }
    return result;
  });
}

}  // namespace ptx
