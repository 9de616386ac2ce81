// In place of memory.cpp and server.cpp, for a build of the extension module itself. It runs in
// Python's process, on tensors that it knows nothing of.
#include "machine.h"

namespace shim {
namespace {

alignas(16) char shared[48 << 10];
[[maybe_unused]] const Machine kMachine = machine = {2, 1024, sizeof shared, Order::kAscending, 0};

}  // namespace

void* access(const void* address, size_t, size_t, bool) { return const_cast<void*>(address); }
char* shared_base() { return shared; }
void reset_shared_memory(size_t) {}

}  // namespace shim
