// The pool behind rjm_fast/_backends/cpu_memory.py. It is native so that no Python runs when a
// tensor is freed: an exception raised there, such as Ctrl-C's, would be swallowed.
#pragma once

#include <pthread.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

namespace rjm {

struct Mapping {
  void* data = nullptr;
  size_t bytes = 0;
};

class MemoryPool {
 public:
  // It is never destroyed, since tensors and its own thread may outlive static destructors.
  static MemoryPool& instance() {
    static MemoryPool& pool = *new MemoryPool;
    return pool;
  }

  // Returns the smallest spare that fits, or else new memory. The data is null if there is none.
  Mapping take(size_t bytes) {
    bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
    const std::lock_guard lock(mutex_);
    auto best = spares_.end();
    for (auto spare = spares_.begin(); spare != spares_.end(); ++spare) {
      const bool fits = bytes <= spare->bytes && spare->bytes / kMostSlack <= bytes;
      if (fits && (best == spares_.end() || spare->bytes <= best->bytes)) best = spare;
    }
    if (best != spares_.end()) {
      const Mapping mapping = *best;
      spares_.erase(best);
      return mapping;
    }
    unmap_spares_below(bytes);  // they have been outgrown
    if (const Mapping mapping = map(bytes); mapping.data) return mapping;
    unmap_spares_below(SIZE_MAX);
    return map(bytes);
  }

  void give_back(Mapping mapping) noexcept {
    if (is_memory_limited()) return unmap(mapping);
    const std::lock_guard lock(mutex_);
    if (spares_.size() == kMostSpares) {
      unmap(spares_.front());
      spares_.erase(spares_.begin());
    }
    spares_.push_back({mapping, Clock::now()});
    if (!has_watcher_) has_watcher_ = start_watcher();
    if (!has_watcher_) mark_reclaimable(spares_.back());
  }

  void release() {
    const std::lock_guard lock(mutex_);
    unmap_spares_below(SIZE_MAX);
  }

  std::vector<uintptr_t> spare_addresses() {
    const std::lock_guard lock(mutex_);
    std::vector<uintptr_t> addresses;
    for (const Spare& spare : spares_) addresses.push_back(reinterpret_cast<uintptr_t>(spare.data));
    return addresses;
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Spare : Mapping {
    Clock::time_point idle_since;
    bool is_reclaimable = false;
  };

  static constexpr size_t kHugePage = 2 << 20;
  // As many as a head uses at once: its weight in another dtype, that weight's gradient, a chunk.
  static constexpr size_t kMostSpares = 3;
  // A spare serves a buffer of down to half its size, so that a batch size which varies still hits.
  static constexpr size_t kMostSlack = 2;
  // Marking pages as reclaimable doubles the time of the next write to them. So a spare is marked
  // only once it has been idle for much longer than that write takes.
  static constexpr std::chrono::milliseconds kIdleTime{250};

  MemoryPool() {
    spares_.reserve(kMostSpares);  // so that giving back never allocates
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] { instance().reset_in_child(); });
  }

  // A child has none of its parent's threads. If it kept the spares, the parent would have to copy
  // each page that it writes.
  void reset_in_child() {
    has_watcher_ = false;
    unmap_spares_below(SIZE_MAX);
    mutex_.unlock();
  }

  static Mapping map(size_t bytes) {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return {};
#ifdef MADV_HUGEPAGE
    madvise(data, bytes, MADV_HUGEPAGE);  // only a hint, so failure does not matter
#endif
    return {data, bytes};
  }

  static void unmap(Mapping mapping) { munmap(mapping.data, mapping.bytes); }

  void unmap_spares_below(size_t bytes) {
    const auto is_below = [bytes](const Spare& spare) { return spare.bytes < bytes; };
    for (const Spare& spare : spares_) {
      if (is_below(spare)) unmap(spare);
    }
    spares_.erase(std::remove_if(spares_.begin(), spares_.end(), is_below), spares_.end());
  }

  // `ulimit -v` and `ulimit -d` count reclaimable pages too, so under them a spare could make one
  // of torch's own allocations fail.
  static bool is_memory_limited() {
    for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
      rlimit limit;
      if (getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) return true;
    }
    return false;
  }

  // The system may take these pages until they are next written. The caller holds the lock, or
  // else the pages could be in use again, and lose what was written to them.
  static void mark_reclaimable(Spare& spare) {
    madvise(spare.data, spare.bytes, MADV_FREE);
    spare.is_reclaimable = true;
  }

  // The watcher marks each spare when its time comes, and ends when none is left to mark.
  void watch() {
    std::unique_lock lock(mutex_);
    const auto is_waiting = [](const Spare& spare) { return !spare.is_reclaimable; };
    while (true) {
      const auto oldest = std::find_if(spares_.begin(), spares_.end(), is_waiting);
      if (oldest == spares_.end()) break;
      const Clock::time_point due = oldest->idle_since + kIdleTime;
      if (Clock::now() >= due) {
        mark_reclaimable(*oldest);
      } else {
        lock.unlock();
        std::this_thread::sleep_until(due);
        lock.lock();
      }
    }
    has_watcher_ = false;
  }

  // It starts with every signal blocked, so that Ctrl-C goes to a thread that can act on it.
  bool start_watcher() {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const auto run = [](void*) -> void* {
      instance().watch();
      return nullptr;
    };
    pthread_t thread;
    const bool has_started = pthread_create(&thread, nullptr, run, nullptr) == 0;
    if (has_started) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return has_started;
  }

  std::mutex mutex_;
  std::vector<Spare> spares_;  // the oldest first
  bool has_watcher_ = false;
};

// Memory of the pool's for torch.frombuffer, whose storage keeps this object alive.
struct PooledBuffer {
  explicit PooledBuffer(size_t size) : mapping(MemoryPool::instance().take(size)), bytes(size) {
    if (!mapping.data) throw std::bad_alloc();
  }
  PooledBuffer(const PooledBuffer&) = delete;
  ~PooledBuffer() { MemoryPool::instance().give_back(mapping); }

  const Mapping mapping;
  const size_t bytes;  // that were asked for. The rest may hold an earlier tensor's values
};

inline void publish_memory_pool(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<PooledBuffer>(module, "PooledBuffer", py::buffer_protocol(), py::module_local())
      .def(py::init<size_t>())
      .def_buffer([](PooledBuffer& buffer) {
        return py::buffer_info(static_cast<uint8_t*>(buffer.mapping.data),
                               static_cast<py::ssize_t>(buffer.bytes));
      });
  module.def("release_spares", [] { MemoryPool::instance().release(); });
  module.def("spare_addresses", [] { return MemoryPool::instance().spare_addresses(); });
}

}  // namespace rjm
