// Moves a block of classes and rows between a strided tensor and a tile of reals, in which the
// rows of one class are adjacent.
#pragma once

#include "kernel.h"
#include "transpose.h"

namespace rjm {
namespace {

typedef uint64_t ShortQuads __attribute__((vector_size(kVectorBytes / 2)));

// Fills a vector with runs of four elements that start `stride` apart.
template <class T>
RJM_INLINE Floats load_quads(const T* from, int64_t stride) {
  if constexpr (sizeof(T) == 2) {
    ShortQuads quads{};
    for (int k = 0; k < kQuads; ++k) quads[k] = load_bytes<uint64_t>(from + k * stride);
    return Element<T>::unpack(bit_cast<Shorts>(quads));
  } else {
#if defined(RJM_AVX512)
    __m512 values = _mm512_maskz_broadcast_f32x4(0x000f, _mm_loadu_ps(from));
    values = _mm512_mask_broadcast_f32x4(values, 0x00f0, _mm_loadu_ps(from + stride));
    values = _mm512_mask_broadcast_f32x4(values, 0x0f00, _mm_loadu_ps(from + 2 * stride));
    return _mm512_mask_broadcast_f32x4(values, 0xf000, _mm_loadu_ps(from + 3 * stride));
#elif defined(RJM_AVX2)
    return _mm256_loadu2_m128(from + stride, from);
#else
    float values[kLanes<float>];
    for (int k = 0; k < kQuads; ++k) std::memcpy(values + 4 * k, from + k * stride, 4 * sizeof(T));
    return load(values);
#endif
  }
}

template <class T>
RJM_INLINE void store_quads(T* to, int64_t stride, Floats values) {
  if constexpr (sizeof(T) == 2) {
    const auto quads = bit_cast<ShortQuads>(Element<T>::pack(values));
    for (int k = 0; k < kQuads; ++k) store_bytes<uint64_t>(to + k * stride, quads[k]);
  } else {
#if defined(RJM_AVX512)
    _mm_storeu_ps(to, _mm512_maskz_extractf32x4_ps(0xf, values, 0));
    _mm_storeu_ps(to + stride, _mm512_maskz_extractf32x4_ps(0xf, values, 1));
    _mm_storeu_ps(to + 2 * stride, _mm512_maskz_extractf32x4_ps(0xf, values, 2));
    _mm_storeu_ps(to + 3 * stride, _mm512_maskz_extractf32x4_ps(0xf, values, 3));
#elif defined(RJM_AVX2)
    _mm256_storeu2_m128(to + stride, to, values);
#else
    float quads[kLanes<float>];
    store(quads, values);
    for (int k = 0; k < kQuads; ++k) std::memcpy(to + k * stride, quads + 4 * k, 4 * sizeof(T));
#endif
  }
}

// Whether the logits, and any gradient, are one run of whole rows.
inline bool has_dense_rows(const Call& call) {
  const auto dense = [&](const Strides& s) { return s.classes == 1 && s.inner == call.classes; };
  return call.outer == 1 && dense(call.logit_strides) &&
         (call.grad == nullptr || dense(call.grad_strides));
}

// Writes adjacent elements. It streams only a run that starts on a cache line.
template <class T>
RJM_INLINE void write_adjacent(T* to, const float* from, int64_t count, bool stream) {
  constexpr int two = 2 * kLanes<float>;
  int64_t c = 0;
  if (stream && reinterpret_cast<uintptr_t>(to) % kLineBytes == 0) {
    for (const int64_t end = count - count % (2 * two); c < end; c += 2 * two) {
      store_band<true>(to + c, load_band<4>(from + c));
    }
  }
  for (; c + two <= count; c += two) {
    prefetch<two>(to + c, kPrefetchBytes);
    store_band(to + c, load_band<2>(from + c));
  }
  const int rest = static_cast<int>(count - c);
  if (rest > 0) store_lanes(to + c, load_lanes<2>(from + c, rest), 0, rest);
}

constexpr int kMostTileRows = 256;

#define RJM_EACH_ELEMENT(count) _Pragma("GCC unroll 4") for (int i = 0; i < count; ++i)

struct TileBlock {
  int64_t first_row, first_class;
  int rows, classes;
  int64_t pitch;  // reals from one class of the tile to the next; a vector more than the rows
};

// Calls move(offset in the tensor, offset in the tile, rows) for each run of evenly spaced rows.
template <class Move>
RJM_INLINE void for_each_run(const Call& call, const Strides& strides, const TileBlock& block,
                             Move move) {
  int64_t outer = block.first_row / call.inner, inner = block.first_row % call.inner;
  for (int done = 0; done < block.rows; ++outer, inner = 0) {
    const int rows = static_cast<int>(lesser<int64_t>(block.rows - done, call.inner - inner));
    move(outer * strides.outer + inner * strides.inner + block.first_class * strides.classes, done,
         rows);
    done += rows;
  }
}

// How many of a run's rows can move through 4 x 4 transposes.
template <class T>
RJM_INLINE int transposable_rows(const Strides& strides, int classes, int rows) {
  const bool suits = sizeof(RealOf<T>) == 4 && strides.classes == 1 && classes >= 4;
  return suits ? rows - rows % kLanes<float> : 0;
}

// These two move up to kMostTileRows elements that lie `step` apart, and may touch a vector more
// of the tile. Vectors and elements take a pass each, since a vector load is slow to see a
// patchwork of recent stores.
template <class T>
RJM_INLINE void read_each(const T* from, int64_t step, int count, RealOf<T>* tile) {
  if constexpr (sizeof(T) == 2) {
    T gathered[kMostTileRows + kLanes<float>];
    store(gathered + count - count % kLanes<float>, Floats{});
    RJM_EACH_ELEMENT(count) gathered[i] = from[i * step];
    for (int i = 0; i < count; i += kLanes<float>) store(tile + i, load(gathered + i));
  } else {
    RJM_EACH_ELEMENT(count) tile[i] = from[i * step];
  }
}

template <class T>
RJM_INLINE void write_each(T* to, int64_t step, int count, const RealOf<T>* tile) {
  if constexpr (sizeof(T) == 2) {
    T narrowed[kMostTileRows];
    for (int i = 0; i < count; i += kLanes<float>) store(narrowed + i, load(tile + i));
    RJM_EACH_ELEMENT(count) to[i * step] = narrowed[i];
  } else {
    RJM_EACH_ELEMENT(count) to[i * step] = tile[i];
  }
}

template <class T>
void gather(const Call& call, const T* tensor, const Strides strides, const TileBlock block,
            RealOf<T>* tile) {
  constexpr int width = kLanes<RealOf<T>>;
  const int64_t step = strides.inner;
  for_each_run(call, strides, block, [=](int64_t offset, int at, int rows) {
    const T* from = tensor + offset;
    const int transposed = transposable_rows<T>(strides, block.classes, rows);
    if constexpr (sizeof(RealOf<T>) == 4) {
      for (int next = 0; next < block.classes; next += 4) {
        const int64_t c = lesser(next, block.classes - 4);
        for (int64_t row = 0; row < transposed; row += width) {
          Floats v[4];
          for (int k = 0; k < 4; ++k) v[k] = load_quads(from + (row + k) * step + c, 4 * step);
          transpose_quads(v);
          for (int k = 0; k < 4; ++k) store(tile + (c + k) * block.pitch + at + row, v[k]);
        }
      }
    }
    for (int c = 0; c < block.classes && transposed < rows; ++c) {
      const T* plane = from + c * strides.classes;
      RealOf<T>* to = tile + c * block.pitch + at;
      int row = transposed;
      for (; step == 1 && row + width <= rows; row += width) store(to + row, load(plane + row));
      read_each(plane + row * step, step, rows - row, to + row);
    }
  });
}

template <class T>
void scatter(const Call& call, T* tensor, const Strides strides, const TileBlock block,
             const RealOf<T>* tile, bool stream) {
  constexpr int width = kLanes<RealOf<T>>;
  const int64_t step = strides.inner;
  for_each_run(call, strides, block, [=](int64_t offset, int at, int rows) {
    T* to = tensor + offset;
    const int transposed = transposable_rows<T>(strides, block.classes, rows);
    if constexpr (sizeof(RealOf<T>) == 4) {
      for (int next = 0; next < block.classes; next += 4) {
        const int64_t c = lesser(next, block.classes - 4);
        for (int64_t row = 0; row < transposed; row += width) {
          Floats v[4];
          for (int k = 0; k < 4; ++k) v[k] = load(tile + (c + k) * block.pitch + at + row);
          transpose_quads(v);
          for (int k = 0; k < 4; ++k) store_quads(to + (row + k) * step + c, 4 * step, v[k]);
        }
      }
    }
    for (int c = 0; c < block.classes && transposed < rows; ++c) {
      T* plane = to + c * strides.classes;
      const RealOf<T>* from = tile + c * block.pitch + at;
      int row = transposed;
      if (stream && reinterpret_cast<uintptr_t>(plane + row) % 64 == 0) {
        for (const int end = rows - (rows - row) % (64 / int(sizeof(T))); row < end; row += width) {
          stream_bytes(plane + row, Element<T>::pack(load(from + row)));
        }
      }
      for (; step == 1 && row + width <= rows; row += width) store(plane + row, load(from + row));
      write_each(plane + row * step, step, rows - row, from + row);
    }
  });
}

}  // namespace
}  // namespace rjm
