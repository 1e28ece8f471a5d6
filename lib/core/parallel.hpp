#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

namespace kjit {

/// Calls `body(0)` to `body(count - 1)` on up to one thread a core. All calls run, unless the caller is
/// interrupted; if some throw, the
/// exception of the lowest index is rethrown.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& body);

/// `transform` of each input, in order.
template <class Inputs, class Transform>
auto parallel_map(const Inputs& inputs, const Transform& transform) {
  using Result = decltype(transform(inputs[0]));
  std::vector<std::optional<Result>> slots(inputs.size());
  parallel_for(inputs.size(), [&](std::size_t i) { slots[i].emplace(transform(inputs[i])); });

  std::vector<Result> results;
  results.reserve(slots.size());
  for (auto& slot : slots) results.push_back(std::move(*slot));
  return results;
}

/// For work that is shorter than a thread's start. Its threads start when they are first needed.
class ThreadPool {
 public:
  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// The caller does its `own` work while the others wake, takes its share, and waits for the rest. The jobs
  /// must not throw.
  void run(std::span<const std::function<void()>> jobs, const std::function<void()>& own);

 private:
  void help();
  void work(std::span<const std::function<void()>> jobs);

  std::atomic<std::size_t> next_ = 0;  // jobs are too short to take turns at a lock
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable done_;
  std::span<const std::function<void()>> jobs_;
  int working_ = 0;  // helpers
  bool ending_ = false;
  std::vector<std::jthread> helpers_;
};

}  // namespace kjit
