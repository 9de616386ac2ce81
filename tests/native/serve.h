// The child's side of remote.py: reads calls from standard input, and writes their memory back.
#pragma once

#include <sanitizer/asan_interface.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace rjm_test {

using Integers = std::vector<int64_t>;

inline void receive(void* to, size_t bytes) {
  if (bytes > 0 && std::fread(to, 1, bytes, stdin) != bytes) std::_Exit(0);
}

inline void send(const void* from, size_t bytes) {
  if (bytes > 0 && std::fwrite(from, 1, bytes, stdout) != bytes) std::_Exit(0);
}

inline size_t receive_size() {
  int64_t value;
  receive(&value, sizeof value);
  return static_cast<size_t>(value);
}

// handle(record, bytes) returns the integers of the reply.
template <class Handle>
[[noreturn]] void serve(Handle handle) {
  struct Span {
    void* block;
    char* data;
    size_t bytes;
  };
  for (;;) {
    const size_t record_bytes = receive_size(), addresses = receive_size();
    std::vector<Span> spans(receive_size());
    std::vector<uintptr_t> record(record_bytes / sizeof(uintptr_t));
    receive(record.data(), record_bytes);
    for (Span& span : spans) {
      span.bytes = receive_size();
      const size_t misalignment = receive_size();
      if (posix_memalign(&span.block, 64, misalignment + span.bytes) != 0) std::abort();
      ASAN_POISON_MEMORY_REGION(span.block, misalignment);
      span.data = static_cast<char*>(span.block) + misalignment;
      receive(span.data, span.bytes);
    }
    // The record came with each address as the number of a span, from 1.
    for (size_t slot = 0; slot < addresses; ++slot) {
      uintptr_t& address = record[slot];
      if (address != 0) address = reinterpret_cast<uintptr_t>(spans[address - 1].data);
    }

    const Integers reply = handle(record.data(), record_bytes);
    const auto count = static_cast<int64_t>(reply.size());
    send(&count, sizeof count);
    send(reply.data(), reply.size() * sizeof(int64_t));
    for (const Span& span : spans) {
      send(span.data, span.bytes);
      std::free(span.block);
    }
    std::fflush(stdout);
  }
}

}  // namespace rjm_test
