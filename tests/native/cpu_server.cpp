// Serves the CPU kernel that it is linked with, on more threads than the wide samples have rows.
#include <algorithm>
#include <thread>

#include "../../csrc/cpu/driver.h"
#include "../../csrc/cpu/losses/driver.h"
#include "serve.h"

namespace {

int32_t parallel_for(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                     void* context) {
  const int64_t share = (end - begin + 6) / 7;
  std::vector<std::thread> threads;
  for (int64_t first = begin; first < end; first += share) {
    threads.emplace_back(body, first, std::min(end, first + share), context);
  }
  for (std::thread& thread : threads) thread.join();
  return 0;
}

template <class Call>
rjm_test::Integers run(const void* record) {
  Call call;
  std::memcpy(&call, record, sizeof call);
  const std::optional<int64_t> bad_target =
      rjm::run_on_cpu(call, *rjm::supported_kernels().at(0), parallel_for);
  return {bad_target.has_value(), bad_target.value_or(0)};
}

}  // namespace

int main() {
  rjm_test::serve([](const void* record, size_t bytes) {
    switch (bytes) {
      case sizeof(rjm::Call):
        return run<rjm::Call>(record);
      case sizeof(rjm::BinaryCall):
        return run<rjm::BinaryCall>(record);
      case sizeof(rjm::DistillationCall):
        return run<rjm::DistillationCall>(record);
      case sizeof(rjm::SamplingCall):
        return run<rjm::SamplingCall>(record);
      case sizeof(rjm::SparseProductCall):
        return run<rjm::SparseProductCall>(record);
    }
    std::abort();
  });
}
