#include "lib/support/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <stdexcept>
#include <string>
#include <utility>

namespace lfm {
namespace {

constexpr int32_t kStop = -1;

/// Spins for about as long as the serial stretches of a forward pass, then sleeps. Yielding while it spins lets a
/// thread that holds a task run where threads outnumber free CPUs.
void wait_while_equal(const std::atomic<int32_t>& word, int32_t value) {
  constexpr auto kSpinTime = std::chrono::microseconds(1500);
  constexpr int kSpinsPerYield = 128;
  for (std::chrono::steady_clock::time_point deadline;;) {
    for (int i = 0; i < kSpinsPerYield; ++i) {
      if (word.load(std::memory_order_acquire) != value) return;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    const auto now = std::chrono::steady_clock::now();
    if (deadline.time_since_epoch().count() == 0) deadline = now + kSpinTime;
    if (now > deadline) return word.wait(value);
    std::this_thread::yield();
  }
}

}  // namespace

int available_cpus() {
  cpu_set_t mask;
  int cpus = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask)
                                                           : static_cast<int>(std::thread::hardware_concurrency());
  int64_t quota = 0, period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) cpus = std::min<int64_t>(cpus, (quota + period - 1) / period);
  return std::max(cpus, 1);
}

ThreadPool::ThreadPool(int threads) {
  if (threads <= 0) threads = available_cpus();
  workers_.reserve(threads - 1);
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (const std::exception&) {
    stop();  // Destroying a thread that still runs would abort the program.
    throw std::runtime_error("the system refuses to start " + std::to_string(threads) + " threads. Lower --threads.");
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  untaken_ = kStop;
  untaken_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int64_t count, const void* context, Call call) {
  if (count <= 1 || workers_.empty()) {
    for (int64_t task = 0; task < count; ++task) call(context, task, 0);
    return;
  }
  count_ = count;
  context_ = context;
  call_ = call;
  unfinished_.store(static_cast<int32_t>(count), std::memory_order_relaxed);
  untaken_ = static_cast<int32_t>(count);
  untaken_.notify_all();
  take_tasks(0);
  while (const int32_t left = unfinished_.load(std::memory_order_acquire)) wait_while_equal(unfinished_, left);
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::take_tasks(int thread) {
  for (int32_t left = untaken_.load(); left > 0;) {
    if (!untaken_.compare_exchange_weak(left, left - 1)) continue;
    try {
      if (!failed_) call_(context_, count_ - left, thread);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    if (--unfinished_ == 0) unfinished_.notify_one();
    left = untaken_.load();
  }
}

void ThreadPool::work(int thread) {
  while (untaken_ != kStop) {
    take_tasks(thread);
    wait_while_equal(untaken_, 0);
  }
}

}  // namespace lfm
