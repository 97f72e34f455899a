// A fork-join pool that is quick enough to fork a hundred times per generated token.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace lfm {

/// The CPUs that this process may use, given its affinity mask and its container's quota.
int available_cpus();

class ThreadPool {
 public:
  /// The calling thread counts as one of `threads`. Zero means `available_cpus()`.
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  /// Calls `body(task, thread)` for every task below `count`, with `thread` below `size()`. Tasks start in order. The
  /// first exception skips those that have not started, and is thrown again here. Not reentrant.
  template <class Body>
  void for_each(int64_t count, const Body& body) {
    run(count, &body,
        [](const void* context, int64_t task, int thread) { (*static_cast<const Body*>(context))(task, thread); });
  }

 private:
  using Call = void (*)(const void* context, int64_t task, int thread);

  void run(int64_t count, const void* context, Call call);
  void take_tasks(int thread);
  void work(int thread);
  void stop();

  // A job waits only for tasks that were taken, never for a worker, so one that the system has descheduled costs
  // nothing. Taking a task is a decrement of `untaken_`; the job's other fields are read only after that succeeds.
  alignas(64) std::atomic<int32_t> untaken_ = 0;
  std::atomic<int32_t> unfinished_ = 0;
  int64_t count_ = 0;
  const void* context_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace lfm
