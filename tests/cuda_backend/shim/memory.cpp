// Checks and counts every load and store of a kernel: bounds, alignment, writes to inputs, reads
// of what was never written, and races.
//
// Two accesses race if one writes and no barrier or launch lies between them. That does not depend
// on the order in which the threads happened to run.
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdlib>

#include "machine.h"

namespace shim {
namespace {

constexpr size_t kCellBytes = 2, kMostSharedBytes = 256 << 10;
// In place of a thread, for readers that nothing has ordered among themselves.
constexpr int16_t kSeveralLanes = -1, kSeveralWarps = -2, kSeveralBlocks = -3;

struct Visit {
  uint32_t time;  // 0 is never
  int16_t thread, warp;
};

struct Cell {
  Visit write, read;
};

struct Region {
  const char* name;
  uintptr_t start;
  size_t bytes;
  Use use;
  std::vector<Cell> cells;  // none for an input
  Traffic traffic;
};

std::vector<Region> regions;
Region shared;
// Kernels get the addresses of the first, which is poisoned, so they cannot go round these checks.
alignas(16) char shared_addresses[kMostSharedBytes], shared_contents[kMostSharedBytes];

Visit now() {
  const auto warp = static_cast<int16_t>(threadIdx.x / 32);
  return {std::max(clock.block_barrier, clock.warp_barrier[warp]),
          static_cast<int16_t>(threadIdx.x), warp};
}

bool comes_before(const Visit& earlier, const Visit& later) {
  if (earlier.time < clock.launch) return true;
  if (earlier.time < clock.block || earlier.thread == kSeveralBlocks) return false;
  if (earlier.time < clock.block_barrier || earlier.thread == later.thread) return true;
  return earlier.thread != kSeveralWarps && earlier.warp == later.warp && earlier.time < later.time;
}

Visit with_reader(const Visit& readers, Visit reader) {
  if (comes_before(readers, reader)) return reader;
  if (readers.time < clock.block || readers.thread == kSeveralBlocks) {
    reader.thread = kSeveralBlocks;
  } else {
    const bool one_warp = readers.thread != kSeveralWarps && readers.warp == reader.warp;
    reader.thread = one_warp ? kSeveralLanes : kSeveralWarps;
  }
  return reader;
}

[[noreturn]] void fail_in(const Region& region, size_t offset, const char* what) {
  fail(std::string(what) + " at byte " + std::to_string(offset) + " of " + region.name);
}

void visit(Region& region, size_t offset, size_t bytes, bool writes) {
  const auto size = static_cast<int64_t>(bytes);
  (writes ? region.traffic.written : region.traffic.read) += size;
  if (bytes == 16)
    (writes ? region.traffic.written_in_packs : region.traffic.read_in_packs) += size;
  if (region.use == Use::kInput) {
    if (writes) fail_in(region, offset, "write to an input");
    return;
  }
  const Visit visitor = now();
  for (size_t at = offset; at < offset + bytes; at += kCellBytes) {
    Cell& cell = region.cells[at / kCellBytes];
    if (!comes_before(cell.write, visitor)) fail_in(region, at, "race with a write");
    if (writes) {
      if (!comes_before(cell.read, visitor)) fail_in(region, at, "race with a read");
      cell.write = visitor;
    } else {
      if (cell.write.time == 0 && region.use == Use::kOutput)
        fail_in(region, at, "uninitialised read");
      cell.read = with_reader(cell.read, visitor);
    }
  }
}

bool holds(const Region& region, uintptr_t address, size_t bytes) {
  return address >= region.start && address + bytes <= region.start + region.bytes;
}

}  // namespace

void* access(const void* pointer, size_t bytes, size_t alignment, bool writes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address % alignment != 0) fail("misaligned access of " + std::to_string(bytes) + " bytes");
  if (holds(shared, address, bytes)) {
    visit(shared, address - shared.start, bytes, writes);
    return shared_contents + (address - shared.start);
  }
  for (Region& region : regions) {
    if (!holds(region, address, bytes)) continue;
    visit(region, address - region.start, bytes, writes);
    return const_cast<void*>(pointer);
  }
  fail(std::string(writes ? "write" : "read") + " out of bounds");
}

char* shared_base() { return shared_addresses; }

void reset_shared_memory(size_t bytes) {
  if (bytes > kMostSharedBytes) fail("the shim has less shared memory than that");
  if (shared.start == 0) __asan_poison_memory_region(shared_addresses, kMostSharedBytes);
  shared.name = "shared memory";
  shared.start = reinterpret_cast<uintptr_t>(shared_addresses);
  shared.bytes = bytes;
  shared.use = Use::kOutput;
  shared.cells.assign(bytes / kCellBytes, Cell{});
}

size_t add_region(const char* name, const void* start, size_t bytes, Use use) {
  if (start == nullptr) bytes = 0;
  regions.push_back({name, reinterpret_cast<uintptr_t>(start), bytes, use,
                     std::vector<Cell>(use == Use::kInput ? 0 : bytes / kCellBytes), Traffic{}});
  return regions.size() - 1;
}

Traffic traffic_of(size_t region) { return regions[region].traffic; }

bool is_wholly_written(size_t region) {
  const std::vector<Cell>& cells = regions[region].cells;
  return std::all_of(cells.begin(), cells.end(), [](const Cell& cell) { return cell.write.time; });
}

void forget_regions() { regions.clear(); }

}  // namespace shim
