// Elements as they lie in memory, and packs: the 16 aligned bytes that a thread moves at once.
#pragma once

#include <cstring>
#include <type_traits>

#include "launch_config.h"
#include "platform.h"

namespace rjm {
namespace {

using Pack = uint4;

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr int kPerPack = kPackBytes / sizeof(T);

// Stays in registers only if every index is known at compile time.
template <class T, int N>
struct Fragment {
  T at[N];
};

template <class To, class From>
RJM_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

RJM_DEVICE int lesser(int a, int b) { return a < b ? a : b; }

template <class T>
RJM_DEVICE RealOf<T> widen(T value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

template <class T>
RJM_DEVICE T narrow(RealOf<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

template <class T>
RJM_DEVICE Fragment<RealOf<T>, kPerPack<T>> unpack(Pack pack) {
  if constexpr (sizeof(T) == 2) {
    const uint32_t words[] = {pack.x, pack.y, pack.z, pack.w};
    Fragment<float, 8> values;
    RJM_UNROLL
    for (int k = 0; k < 8; ++k) {
      const uint32_t word = words[k / 2];
      if constexpr (std::is_same_v<T, __half>) {
        values.at[k] = widen(same_bits<T>(static_cast<uint16_t>(k % 2 ? word >> 16 : word)));
      } else {
        values.at[k] = same_bits<float>(k % 2 ? word & 0xffff0000u : word << 16);
      }
    }
    return values;
  } else {
    return same_bits<Fragment<T, kPerPack<T>>>(pack);
  }
}

template <class T>
RJM_DEVICE Pack to_pack(const Fragment<RealOf<T>, kPerPack<T>>& values) {
  if constexpr (sizeof(T) == 2) {
    const auto pair = [&](int k) {
      if constexpr (std::is_same_v<T, __half>) {
        return same_bits<uint32_t>(__floats2half2_rn(values.at[k], values.at[k + 1]));
      } else {
        return same_bits<uint32_t>(__floats2bfloat162_rn(values.at[k], values.at[k + 1]));
      }
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  } else {
    return same_bits<Pack>(values);
  }
}

// The pack that starts `skew` elements into `low` and ends in `high`.
struct Straddling {
  Pack low, high;
  int skew;
};

template <class T>
RJM_DEVICE Fragment<RealOf<T>, kPerPack<T>> unpack(const Straddling& packs) {
  const auto [low, high, skew] = packs;
  const int bytes = skew * static_cast<int>(sizeof(T));
  uint32_t w[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  RJM_UNROLL
  for (int k = 0; k < 6; ++k) w[k] = bytes & 8 ? w[k + 2] : w[k];
  RJM_UNROLL
  for (int k = 0; k < 5; ++k) w[k] = bytes & 4 ? w[k + 1] : w[k];
  if constexpr (sizeof(T) == 2) {
    RJM_UNROLL
    for (int k = 0; k < 4; ++k) w[k] = __funnelshift_r(w[k], w[k + 1], (bytes & 2) * 8);
  }
  return unpack<T>(Pack{w[0], w[1], w[2], w[3]});
}

// How many elements into a pack `address` is.
template <class T>
RJM_DEVICE int skew_of(const T* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % kPackBytes / sizeof(T));
}

// A run of elements, cut into `head` single ones, whole packs, and more single ones.
template <class T>
struct Cut {
  int head, packs;

  RJM_DEVICE int start_of(int pack) const { return head + pack * kPerPack<T>; }
  RJM_DEVICE int singles(int length) const { return length - packs * kPerPack<T>; }
  RJM_DEVICE int single(int number) const {
    return number < head ? number : number + packs * kPerPack<T>;
  }
};

template <class T>
RJM_DEVICE Cut<T> cut_run(const T* start, int length) {
  const int head = lesser(-skew_of(start) & (kPerPack<T> - 1), length);
  return {head, (length - head) / kPerPack<T>};
}

// N elements `step` apart: as packs if they happen to be whole ones.
template <int N, class T>
RJM_DEVICE Fragment<RealOf<T>, N> load_fragment(const T* first, int64_t step) {
  constexpr int kWidth = kPerPack<T>;
  Fragment<RealOf<T>, N> values;
  if constexpr (N % kWidth == 0) {
    if (step == 1 && skew_of(first) == 0) {
      RJM_UNROLL
      for (int pack = 0; pack < N / kWidth; ++pack) {
        const auto part = unpack<T>(load(reinterpret_cast<const Pack*>(first) + pack));
        RJM_UNROLL
        for (int k = 0; k < kWidth; ++k) values.at[pack * kWidth + k] = part.at[k];
      }
      return values;
    }
  }
  RJM_UNROLL
  for (int k = 0; k < N; ++k, first += step) values.at[k] = widen(load(first));
  return values;
}

}  // namespace
}  // namespace rjm
