// Decides how a call is laid over the GPU. Whatever sets the order of a sum depends on the logits
// alone, not on the stage or the gradient, so that every route gives the same bits.
#pragma once

#include <array>
#include <cstddef>

#include "../common/call.h"

namespace rjm {

constexpr int kWarp = 32;
constexpr int kPackBytes = 16;
constexpr int kTileBatch = 4;              // classes that a thread of a tile takes at a time
constexpr int kScratchBytesPerWarp = 128;  // shared memory for reductions, ahead of the logits
constexpr int kPartialReals = 14;          // what a split of a row leaves in the workspace

RJM_INLINE int scratch_bytes(unsigned threads) { return threads / kWarp * kScratchBytesPerWarp; }

enum class RowMapping : int { kWideRows, kRowTiles };

// Each has its own kernels, so that the default loss does not pay for the others' registers. The
// soft ones test for a softcap as they go. kSmoothed is for wide rows that are_evenly_smoothed.
enum class LossVariant : int { kPlain, kCapped, kSoft, kSmoothed };

// A multiprocessor's 64K registers give these threads 64, 128 or 255 each: enough not to spill.
constexpr int most_threads(RowMapping mapping, LossVariant variant, bool float64) {
  if (float64) return 256;
  return mapping == RowMapping::kRowTiles || variant == LossVariant::kSoft ? 512 : 1024;
}

// `LaunchTuning` in rjm_fast/_backends/cuda.py explains each, and holds the values.
struct LaunchTuning {
  int block_threads, most_row_threads, packs_per_thread, held_bytes, few_classes, tile_bytes;
  int blocks_per_multiprocessor, split_below_percent, shortest_split, longest_run;
};

using TuningValues = std::array<int, sizeof(LaunchTuning) / sizeof(int)>;

// Throws std::invalid_argument for values that the kernels cannot work with.
LaunchTuning checked_tuning(const TuningValues& values);

struct DeviceLimits {
  int multiprocessors, block_threads, shared_bytes;
};

struct LaunchConfig {
  RowMapping mapping;
  LossVariant variant;
  int blocks, threads, shared_bytes;
  int team, rows_per_block;   // a team of adjacent threads, a power of two, owns a row
  int row_groups;             // of rows_per_block rows each
  int splits, split_classes;  // split-K: the blocks that share a row, and the classes of each
  int held;                   // in shared memory: packs of each wide row, or classes of a tile
  bool class_major;           // in a tile, a class's positions are adjacent, not a row's classes
  int pitch;                  // elements from one such run of a tile to the next

  // The workspace holds a counter of finished blocks, doubles for the divisor, doubles for the
  // loss, then split-K's partials.
  int divisor_partials, loss_partials;
  size_t workspace_bytes;
};

// Makes the rows of an (N, C) call its inner dimension, as all that follows expects.
Call with_inner_rows(Call call);

LaunchConfig choose_launch_config(const Call& call, const LaunchTuning& tuning,
                                  const DeviceLimits& limits);

}  // namespace rjm
