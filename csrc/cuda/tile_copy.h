// Moves a tile between a tensor and shared memory with all threads of the block, in packs.
#pragma once

#include "packs.h"

namespace rjm {
namespace {

// Runs of adjacent elements: `stride` apart in the tensor, and `pitch` apart in shared memory.
struct Runs {
  int count, length;
  int64_t stride;
  int pitch;
};

// Calls put(i, get(i)) for i = first, first + step, ... below end, several gets ahead of the puts.
template <class Get, class Put>
RJM_DEVICE void move_each(int first, int end, int step, Get get, Put put) {
  constexpr int kInFlight = 4;
  RJM_NO_UNROLL
  for (int base = first; base < end; base += kInFlight * step) {
    decltype(get(0)) items[kInFlight] = {};
    RJM_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (base + k * step < end) items[k] = get(base + k * step);
    }
    RJM_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (base + k * step < end) put(base + k * step, items[k]);
    }
  }
}

// Where a pack or a single element lies on both sides, if the run has one of that number.
struct Piece {
  bool exists;
  int in_tile;
  int64_t in_tensor;
};

template <class T>
class RunPieces {
 public:
  RJM_DEVICE RunPieces(const T* tensor, const Runs& runs) : tensor_(tensor), runs_(runs) {}

  RJM_DEVICE int packs() const { return runs_.count * packs_per_run(); }

  RJM_DEVICE int singles() const {
    const int64_t spread = runs_.length | (runs_.count > 1 ? runs_.stride : 0);
    return skew_of(tensor_) == 0 && spread % kPerPack<T> == 0 ? 0 : runs_.count * kSinglesPerRun;
  }

  RJM_DEVICE Piece pack(unsigned number) const {
    const int run = number / packs_per_run(), pack = number % packs_per_run();
    const Cut<T> cut = cut_of(run);
    return piece(pack < cut.packs, run, cut.start_of(pack));
  }

  RJM_DEVICE Piece single(unsigned number) const {
    const int run = number / kSinglesPerRun, single = number % kSinglesPerRun;
    const Cut<T> cut = cut_of(run);
    return piece(single < cut.singles(runs_.length), run, cut.single(single));
  }

 private:
  static constexpr int kSinglesPerRun = 2 * kPerPack<T>;

  RJM_DEVICE int packs_per_run() const { return runs_.length / kPerPack<T>; }
  RJM_DEVICE Cut<T> cut_of(int run) const {
    return cut_run(tensor_ + run * runs_.stride, runs_.length);
  }

  RJM_DEVICE Piece piece(bool exists, int run, int element) const {
    return {exists, run * runs_.pitch + element, run * runs_.stride + element};
  }

  const T* const tensor_;
  const Runs runs_;
};

// The tile must be aligned as the tensor is, run for run.
template <class T>
RJM_DEVICE void copy_in(T* tile, const T* tensor, const Runs& runs) {
  const RunPieces<T> pieces(tensor, runs);
  const auto copy = [&](auto unit, int count, auto piece_of) {
    using Unit = decltype(unit);
    struct Item {
      Unit value;
      int in_tile;
    };
    const auto get = [&](int number) {
      const Piece piece = piece_of(number);
      if (!piece.exists) return Item{Unit{}, -1};
      return Item{load(reinterpret_cast<const Unit*>(tensor + piece.in_tensor)), piece.in_tile};
    };
    move_each(threadIdx.x, count, blockDim.x, get, [&](int, const Item& item) {
      if (item.in_tile >= 0) store(reinterpret_cast<Unit*>(tile + item.in_tile), item.value);
    });
  };
  copy(Pack{}, pieces.packs(), [&](int number) { return pieces.pack(number); });
  copy(T{}, pieces.singles(), [&](int number) { return pieces.single(number); });
}

// The tile may be aligned in any way.
template <class T>
RJM_DEVICE void copy_out(const T* tile, T* tensor, const Runs& runs) {
  const RunPieces<T> pieces(tensor, runs);
  RJM_NO_UNROLL
  for (int number = threadIdx.x; number < pieces.packs(); number += blockDim.x) {
    const Piece piece = pieces.pack(number);
    if (!piece.exists) continue;
    const T* const from = tile + piece.in_tile;
    store(reinterpret_cast<Pack*>(tensor + piece.in_tensor),
          skew_of(from) == 0 ? load(reinterpret_cast<const Pack*>(from))
                             : to_pack<T>(load_several<kPerPack<T>>(from, 1)));
  }
  RJM_NO_UNROLL
  for (int number = threadIdx.x; number < pieces.singles(); number += blockDim.x) {
    const Piece piece = pieces.single(number);
    if (piece.exists) store(tensor + piece.in_tensor, load(tile + piece.in_tile));
  }
}

}  // namespace
}  // namespace rjm
