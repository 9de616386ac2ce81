// Adjacent threads that work on one row: a part of a warp, a warp, or the whole block.
//
// Every thread of the block must make each call here, also one whose team has no row.
#pragma once

#include "launch_config.h"
#include "platform.h"

namespace rjm {
namespace {

constexpr unsigned kWholeWarp = 0xffffffffu;

// Where a block's warps leave their partials: [offset, offset + room) of each warp's
// scratch bytes. Two reductions in one slot need a barrier between them. A row's two alternate,
// so each supplies that barrier for the other.
template <int Offset, int Room>
struct Slot {
  static_assert(Offset + Room <= kScratchBytesPerWarp);

  template <class Value>
  static RJM_DEVICE Value* partials() {
    static_assert(sizeof(Value) <= Room && Offset % alignof(Value) == 0);
    return reinterpret_cast<Value*>(shared_memory() + Offset * (blockDim.x / kWarp));
  }
};

using BatchSlot = Slot<0, 8>;
using PeakSlot = Slot<8, 16>;
using SumsSlot = Slot<24, 96>;
using DivisorSlot = Slot<120, 8>;  // no reduction's: it spares the loops over classes a register

template <class T>
RJM_DEVICE T from_lane(T value, int distance) {
  return __shfl_xor_sync(kWholeWarp, value, distance);
}

// Value::combine_lane(distance) takes in the value of the lane that far away. Combining commutes,
// so all `lanes` end with the same bits.
template <class Value>
RJM_DEVICE void warp_reduce(Value& value, int lanes) {
  RJM_NO_UNROLL
  for (int distance = lanes / 2; distance > 0; distance /= 2) value.combine_lane(distance);
}

struct Team {
  int size;

  RJM_DEVICE int lane() const { return static_cast<int>(threadIdx.x) & (size - 1); }
  RJM_DEVICE int number() const { return static_cast<int>(threadIdx.x) >> (__ffs(size) - 1); }

  // Orders the team's memory accesses, which shuffles do not.
  RJM_DEVICE void sync() const {
    if (size > kWarp) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }

  template <class Where, class Value>
  RJM_DEVICE void all_reduce(Value& value) const {
    warp_reduce(value, size < kWarp ? size : kWarp);
    if (size > kWarp) {
      Value* const partials = Where::template partials<Value>();
      const int warps = size / kWarp;
      if (threadIdx.x % kWarp == 0) store(partials + threadIdx.x / kWarp, value);
      __syncthreads();
      value = load(partials + (threadIdx.x & (warps - 1)));
      warp_reduce(value, warps);
    }
  }
};

}  // namespace
}  // namespace rjm
