// The child's side of remote.py: reads calls from standard input, and writes their memory back.
#pragma once

#include <sanitizer/asan_interface.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "../../csrc/common/call.h"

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

// handle(call, extra integers) returns the integers of the reply.
template <class Handle>
[[noreturn]] void serve(Handle handle) {
  struct Span {
    void* block;
    char* data;
    size_t bytes;
  };
  for (;;) {
    rjm::Call call;
    receive(&call, sizeof call);
    Integers extra(receive_size());
    receive(extra.data(), extra.size() * sizeof(int64_t));

    std::vector<Span> spans(receive_size());
    for (Span& span : spans) {
      span.bytes = receive_size();
      const size_t misalignment = receive_size();
      if (posix_memalign(&span.block, 64, misalignment + span.bytes) != 0) std::abort();
      ASAN_POISON_MEMORY_REGION(span.block, misalignment);
      span.data = static_cast<char*>(span.block) + misalignment;
      receive(span.data, span.bytes);
    }
    // The record came with each address as the number of a span, from 1.
    uintptr_t addresses[rjm::kCallAddresses];
    std::memcpy(addresses, &call, sizeof addresses);
    for (uintptr_t& address : addresses) {
      if (address != 0) address = reinterpret_cast<uintptr_t>(spans[address - 1].data);
    }
    std::memcpy(static_cast<void*>(&call), addresses, sizeof addresses);

    const Integers reply = handle(call, extra);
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
