// Instructions that move values: between registers, between lanes, and to and from memory.
#include <algorithm>

#include "instruction.h"

namespace ptx {
namespace {

struct Type {
  const char* name;
  int bytes;
};

constexpr Type kTypes[] = {{"b8", 1},  {"u8", 1},  {"s8", 1},  {"b16", 2}, {"u16", 2},
                           {"s16", 2}, {"b32", 4}, {"u32", 4}, {"s32", 4}, {"f32", 4},
                           {"b64", 8}, {"u64", 8}, {"s64", 8}, {"f64", 8}};

// Windows other than the global one take 32-bit addresses.
uint64_t address_of(const Step& step, size_t operand, int lane, uint64_t window) {
  const uint64_t address = step.in(operand)[lane] + step.instruction.offset;
  return window == 0 ? address : window + static_cast<uint32_t>(address);
}

void load(const Step& step, uint64_t window, int count, Type type) {
  const int spare_bits = type.name[0] == 's' ? 64 - 8 * type.bytes : 0;
  step.for_lanes([&](int lane) {
    char bytes[32];
    step.memory.read(address_of(step, count, lane, window), count * type.bytes,
                     step.first_thread + lane, bytes);
    for (int k = 0; k < count; ++k) {
      uint64_t value = 0;
      std::memcpy(&value, bytes + k * type.bytes, type.bytes);
      step.out(k)[lane] = static_cast<int64_t>(value << spare_bits) >> spare_bits;
    }
  });
}

// Parameters are most of a short kernel's loads, and all lanes read the same one.
void load_parameter(const Step& step, int count, Type type) {
  Step first = step;
  first.active &= -step.active;
  load(first, Memory::kParamWindow, count, type);
  for (int k = 0; k < count; ++k) {
    Lanes& result = step.out(k);
    const uint64_t value = result[__builtin_ctz(step.active)];
    step.for_lanes([&](int lane) { result[lane] = value; });
  }
}

void store(const Step& step, uint64_t window, int count, Type type) {
  step.for_lanes([&](int lane) {
    char bytes[32];
    for (int k = 0; k < count; ++k) {
      std::memcpy(bytes + k * type.bytes, &step.in(1 + k)[lane], type.bytes);
    }
    step.memory.write(address_of(step, 0, lane, window), count * type.bytes,
                      step.first_thread + lane, bytes);
  });
}

void define_accesses(InstructionSet& set, int count, Type type) {
  const std::string shape = (count > 1 ? ".v" + std::to_string(count) : "") + "." + type.name;
  for (const auto& space : {std::pair{"", uint64_t{0}}, std::pair{".global", uint64_t{0}},
                            std::pair{".shared", Memory::kSharedWindow}}) {
    set.add("ld" + (space.first + shape), Kind::kPlain,
            [=](const Step& step) { load(step, space.second, count, type); });
    set.add("st" + (space.first + shape), Kind::kPlain,
            [=](const Step& step) { store(step, space.second, count, type); });
  }
  const auto parameter = [=](const Step& step) {
    const Lanes& addresses = step.in(count);
    const bool uniform = std::count(addresses.begin(), addresses.end(), addresses[0]) == kWarp;
    uniform ? load_parameter(step, count, type) : load(step, Memory::kParamWindow, count, type);
  };
  set.add("ld.param" + shape, Kind::kPlain, parameter);
  set.alias("ld.param::entry" + shape, "ld.param" + shape);
  set.alias("ld.shared::cta" + shape, "ld.shared" + shape);
  set.alias("st.shared::cta" + shape, "st.shared" + shape);
  // Hints to the caches change no value. "ld.global.nc" would, as gradients overwrite logits.
  for (const char* hint : {".cg", ".L1::evict_first", ".L1::evict_first.L2::cache_hint"}) {
    set.alias("ld.global" + (hint + shape), "ld.global" + shape);
  }
  set.alias("st.global.cs" + shape, "st.global" + shape);
}

// Lanes 8m to 8m + 7 point at the rows of matrix m, of 8 x 8 16-bit elements. Each lane has two
// elements of each matrix in a register.
void move_matrices(const Step& step, bool loads, int count, bool transposed) {
  for (int matrix = 0; matrix < count; ++matrix) {
    uint16_t rows[8][8];
    const auto element = [&](int lane, int half) -> uint16_t& {
      const int major = lane / 4, minor = lane % 4 * 2 + half;
      return transposed ? rows[minor][major] : rows[major][minor];
    };
    for (int lane = 0; !loads && lane < kWarp; ++lane) {
      for (int half : {0, 1}) element(lane, half) = step.in(1 + matrix)[lane] >> 16 * half;
    }
    for (int row = 0; row < 8; ++row) {
      const int lane = 8 * matrix + row, thread = step.first_thread + lane;
      const uint64_t at = address_of(step, loads ? count : 0, lane, Memory::kSharedWindow);
      loads ? step.memory.read(at, 16, thread, rows[row])
            : step.memory.write(at, 16, thread, rows[row]);
    }
    for (int lane = 0; loads && lane < kWarp; ++lane) {
      step.out(matrix)[lane] = uint32_t{element(lane, 1)} << 16 | element(lane, 0);
    }
  }
}

void require_whole_warp(const Lanes& members) {
  if (static_cast<Mask>(members[0]) != kAllLanes) throw Fault("a part of a warp is not emulated");
}

template <class SourceLane>
void define_shuffle(InstructionSet& set, const std::string& mode, SourceLane source_lane) {
  set.add("shfl.sync." + mode + ".b32", Kind::kCollective, [=](const Step& step) {
    const size_t first = step.instruction.operands.size() - 4;  // 2 if it also gives a predicate
    require_whole_warp(step.in(first + 3));
    const uint64_t last_lane = mode == "up" ? 0 : kWarp - 1;
    if (step.in(first + 2)[0] != last_lane) throw Fault("a shuffle in segments is not emulated");
    const Lanes values = step.in(first), selectors = step.in(first + 1);
    step.for_lanes([&](int lane) {
      step.out(0)[lane] = values[source_lane(lane, selectors[lane] % kWarp)];
      if (first == 2)
        step.out(1)[lane] = mode != "up" || source_lane(lane, selectors[lane] % kWarp) != lane;
    });
  });
}

void define_collectives(InstructionSet& set) {
  define_shuffle(set, "bfly", [](int lane, int distance) { return lane ^ distance; });
  define_shuffle(set, "idx", [](int, int source) { return source; });
  define_shuffle(set, "up", [](int lane, int by) { return lane < by ? lane : lane - by; });
  set.add("redux.sync.add.s32", Kind::kCollective, [](const Step& step) {
    require_whole_warp(step.in(2));
    uint32_t sum = 0;
    for (const uint64_t bits : step.in(1)) sum += static_cast<uint32_t>(bits);
    step.out(0).fill(sum);
  });
  set.add("redux.sync.min.s32", Kind::kCollective, [](const Step& step) {
    require_whole_warp(step.in(2));
    int32_t least = INT32_MAX;
    for (const uint64_t bits : step.in(1)) least = std::min(least, from_bits<int32_t>(bits));
    step.out(0).fill(to_bits(least));
  });
  set.add("vote.sync.ballot.b32", Kind::kCollective, [](const Step& step) {
    require_whole_warp(step.in(2));
    Mask votes = 0;
    for (int lane = 0; lane < kWarp; ++lane)
      votes |= static_cast<Mask>(step.in(1)[lane] & 1) << lane;
    step.out(0).fill(votes);
  });
  set.add("bar.warp.sync", Kind::kCollective, [](const Step& step) {
    require_whole_warp(step.in(0));
    step.memory.ordering.warp_barrier(step.first_thread / kWarp);
  });
  for (const int count : {1, 2, 4}) {
    for (const bool transposed : {false, true}) {
      const std::string rest = "matrix.sync.aligned.m8n8.x" + std::to_string(count) +
                               (transposed ? ".trans" : "") + ".shared.b16";
      for (const bool loads : {false, true}) {
        set.add((loads ? "ld" : "st") + rest, Kind::kCollective,
                [=](const Step& step) { move_matrices(step, loads, count, transposed); });
      }
    }
  }
}

// The parser calls "mov.b32 d, {a, b}" a pack, and "mov.b32 {a, b}, d" an unpack.
template <class Part>
void define_packing(InstructionSet& set, const std::string& type) {
  constexpr int kBits = 8 * sizeof(Part);
  set.define("pack." + type, [](Part low, Part high) { return uint64_t{high} << kBits | low; });
  set.add("unpack." + type, Kind::kPlain, [](const Step& step) {
    step.for_lanes([&](int lane) {
      const uint64_t whole = step.in(2)[lane];
      step.out(0)[lane] = whole;
      step.out(1)[lane] = whole >> kBits;
    });
  });
}

}  // namespace

void define_data_movement(InstructionSet& set) {
  set.define("mov.pred", [](uint64_t a) { return a; });
  for (const Type type : kTypes) {
    set.alias(std::string("mov.") + type.name, "mov.pred");
    set.define(std::string("selp.") + type.name,
               [](uint64_t a, uint64_t b, bool first) { return first ? a : b; });
    for (const int count : {1, 2, 4}) define_accesses(set, count, type);
  }
  define_packing<uint16_t>(set, "b32");
  define_packing<uint32_t>(set, "b64");
  define_collectives(set);
  set.alias("cvta.to.global.u64", "mov.pred");
  set.define("cvta.shared.u64", [](uint32_t offset) { return Memory::kSharedWindow + offset; });
  set.alias("createpolicy.fractional.L2::evict_first.b64", "mov.pred");
  set.add("atom.acq_rel.gpu.global.add.u32", Kind::kPlain, [](const Step& step) {
    step.for_lanes([&](int lane) {
      step.out(0)[lane] = step.memory.atomic_add(address_of(step, 1, lane, 0), step.in(2)[lane],
                                                 step.first_thread + lane);
    });
  });
  set.alias("atom.global.gpu.acq_rel.add.u32", "atom.acq_rel.gpu.global.add.u32");
}

}  // namespace ptx
