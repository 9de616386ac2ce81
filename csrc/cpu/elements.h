// Reads and writes the four element types as vectors of reals.
#pragma once

#include "vec.h"

namespace rjm {
namespace {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
constexpr bool kIsBFloat16 = false;
template <>
[[maybe_unused]] constexpr bool kIsBFloat16<BFloat16> = true;

#if defined(RJM_AVX512)
constexpr Words kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#endif

// Calls action(an element of this dtype), which must be one whose arithmetic is in Real.
template <class Real, class Action>
RJM_INLINE void with_element(DType dtype, Action action) {
  if constexpr (sizeof(Real) == sizeof(float)) {
    if (dtype == DType::kFloat16) return action(Half{});
    if (dtype == DType::kBFloat16) return action(BFloat16{});
  }
  action(Real{});
}

// The same for any of the four dtypes.
template <class Action>
RJM_INLINE void with_any_element(DType dtype, Action action) {
  if (dtype == DType::kFloat64) return action(double{});
  with_element<float>(dtype, action);
}

RJM_INLINE Words into_upper_halves(Shorts bits) {
#if defined(RJM_AVX512)
  return bit_cast<Words>(
      _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, bit_cast<__m512i>(kLaneNumbers << 16),
                                     _mm512_castsi256_si512(bit_cast<__m256i>(bits))));
#elif defined(RJM_AVX2)
  // The broadcast is part of the load, which leaves one operation.
  const Words place = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                       0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  const __m256i twice = _mm256_broadcastsi128_si256(bit_cast<__m128i>(bits));
  return bit_cast<Words>(_mm256_shuffle_epi8(twice, bit_cast<__m256i>(place)));
#else
  return __builtin_convertvector(bits, Words) << 16;
#endif
}

RJM_INLINE Shorts upper_halves(Words words) { return __builtin_convertvector(words >> 16, Shorts); }

// Packed is the memory image of one vector's worth of elements.
template <class T>
struct Element {
  using Real = T;
  using Packed = Vec<T>;
  static RJM_INLINE Vec<T> unpack(Packed values) { return values; }
  static RJM_INLINE Packed pack(Vec<T> values) { return values; }
};

template <>
struct Element<BFloat16> {
  using Real = float;
  using Packed = Shorts;

  static RJM_INLINE Floats unpack(Shorts bits) { return bit_cast<Floats>(into_upper_halves(bits)); }

  // Rounds halves away from zero, which is as near as rounding them to even and much cheaper.
  // A NaN with a full payload would carry into the sign.
  static RJM_INLINE Words round(Floats values) {
    const Words bits = bit_cast<Words>(values);
#if defined(RJM_AVX512)
    return values == values ? bits + 0x8000u : bits;
#else
    return bits + (bit_cast<Words>(values == values) & 0x8000u);
#endif
  }

  static RJM_INLINE Shorts pack(Floats values) { return upper_halves(round(values)); }

  // Two vectors narrow together for the price of one.
#if defined(RJM_AVX512)
  static RJM_INLINE __m512i pack_two(Floats low, Floats high) {
    const Words odd = kLaneNumbers * 0x00040004u + 0x00030001u;
    return _mm512_permutex2var_epi16(bit_cast<__m512i>(round(low)), bit_cast<__m512i>(odd),
                                     bit_cast<__m512i>(round(high)));
  }
#elif defined(RJM_AVX2)
  static RJM_INLINE __m256i pack_two(Floats low, Floats high) {
    const __m256i mixed = _mm256_packus_epi32(bit_cast<__m256i>(round(low) >> 16),
                                              bit_cast<__m256i>(round(high) >> 16));
    return _mm256_permute4x64_epi64(mixed, 0xd8);
  }
#endif
};

template <>
struct Element<Half> {
  using Real = float;
  using Packed = Shorts;

#if defined(RJM_AVX512)
  static RJM_INLINE Floats unpack(Shorts bits) {
    return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(bits));
  }
  static RJM_INLINE Shorts pack(Floats values) {
    return bit_cast<Shorts>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(RJM_AVX2)
  static RJM_INLINE Floats unpack(Shorts bits) { return _mm256_cvtph_ps(bit_cast<__m128i>(bits)); }
  static RJM_INLINE Shorts pack(Floats values) {
    return bit_cast<Shorts>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(RJM_NEON)
  static RJM_INLINE Floats unpack(Shorts bits) { return vcvt_f32_f16(bit_cast<float16x4_t>(bits)); }
  static RJM_INLINE Shorts pack(Floats values) { return bit_cast<Shorts>(vcvt_f16_f32(values)); }
#else
  static constexpr uint32_t kRebias = (127u - 15u) << 23;

  static RJM_INLINE Floats unpack(Shorts bits) {
    const Words words = into_upper_halves(bits) >> 16, magnitude = words & 0x7fffu;
    const Words normal = (magnitude << 13) + kRebias;
    // At 0.5, a float's last place is float16's smallest subnormal.
    const Words subnormal = bit_cast<Words>(bit_cast<Floats>(magnitude | 0x3f000000u) - 0.5f);
    const Words finite = magnitude < 0x0400u ? subnormal : normal;
    const Words result = magnitude < 0x7c00u ? finite : normal + kRebias;
    return bit_cast<Floats>(result | (words & 0x8000u) << 16);
  }

  static RJM_INLINE Shorts pack(Floats values) {
    const Words words = bit_cast<Words>(values), magnitude = words & 0x7fffffffu;
    const Words normal = (magnitude - kRebias + 0x0fffu + (magnitude >> 13 & 1u)) >> 13;
    const Words subnormal = bit_cast<Words>(bit_cast<Floats>(magnitude) + 0.5f) - 0x3f000000u;
    const Words finite = magnitude < 0x38800000u ? subnormal : normal;
    const Words infinite = magnitude > 0x7f800000u ? Words{} + 0x7e00u : Words{} + 0x7c00u;
    const Words result = magnitude < 0x47800000u ? finite : infinite;
    return upper_halves(result << 16 | (words & 0x80000000u));
  }
#endif
};

template <class T>
using RealOf = typename Element<T>::Real;

template <class T>
RJM_INLINE Vec<RealOf<T>> load(const T* from) {
  return Element<T>::unpack(load_bytes<typename Element<T>::Packed>(from));
}

template <class T>
RJM_INLINE void store(T* to, Vec<RealOf<T>> values) {
  store_bytes(to, Element<T>::pack(values));
}

// Loads up to a vector's worth of elements `stride` apart; the other lanes are zero.
template <class T>
RJM_INLINE Vec<RealOf<T>> load_some(const T* from, int count, int64_t stride = 1) {
  if (count == kLanes<RealOf<T>> && stride == 1) return load(from);
  T gathered[kLanes<RealOf<T>>] = {};
  for (int lane = 0; lane < count; ++lane) gathered[lane] = from[lane * stride];
  return load(gathered);
}

template <class T>
RJM_INLINE RealOf<T> load_one(const T* from) {
  if constexpr (sizeof(T) == 2) {
    return Element<T>::unpack(Shorts{from->bits})[0];
  } else {
    return *from;
  }
}

template <class T>
RJM_INLINE void store_some(T* to, Vec<RealOf<T>> values, int count, int64_t stride = 1) {
  if (count == kLanes<RealOf<T>> && stride == 1) return store(to, values);
  T narrowed[kLanes<RealOf<T>>];
  store(narrowed, values);
  for (int lane = 0; lane < count; ++lane) to[lane * stride] = narrowed[lane];
}

}  // namespace
}  // namespace rjm
