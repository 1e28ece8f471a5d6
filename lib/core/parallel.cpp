#include "core/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>

#include "core/interrupt.hpp"

namespace kjit {
namespace {

/// The cores this process may use, which in a container can be far fewer than the machine has.
std::size_t usable_cores() {
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) != 0) return std::thread::hardware_concurrency();
  return static_cast<std::size_t>(CPU_COUNT(&cores));
}

}  // namespace

void parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) {
  std::vector<std::exception_ptr> errors(count);
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < count; i = next++) {
      try {
        check_interrupt();
        body(i);
      } catch (const Interrupted&) {
        errors[i] = std::current_exception();
        next = count;
      } catch (...) {
        errors[i] = std::current_exception();
      }
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (std::size_t i = 1; i < std::min(count, usable_cores()); ++i) helpers.emplace_back(work);
    work();
  }
  for (const auto& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

ThreadPool::~ThreadPool() {
  const std::scoped_lock lock{mutex_};
  ending_ = true;
  posted_.notify_all();
}

void ThreadPool::run(std::span<const std::function<void()>> jobs, const std::function<void()>& own) {
  if (jobs.empty()) return own();
  static const std::size_t most_helpers = std::min<std::size_t>(usable_cores() * 3 / 4, 24);
  while (helpers_.size() < std::min(jobs.size() - 1, most_helpers)) helpers_.emplace_back([this] { help(); });
  std::unique_lock lock{mutex_};
  jobs_ = jobs;
  next_ = 0;
  lock.unlock();
  if (jobs.size() > 1) posted_.notify_all();
  std::exception_ptr error;
  try {
    own();
  } catch (...) {
    error = std::current_exception();
  }
  work(jobs);
  lock.lock();
  done_.wait(lock, [&] { return working_ == 0; });
  if (error) std::rethrow_exception(error);
}

void ThreadPool::help() {
  for (std::unique_lock lock{mutex_};;) {
    posted_.wait(lock, [&] { return ending_ || next_ < jobs_.size(); });
    if (ending_) return;
    const std::span jobs = jobs_;
    ++working_;
    lock.unlock();
    work(jobs);
    lock.lock();
    if (--working_ == 0) done_.notify_one();
  }
}

void ThreadPool::work(std::span<const std::function<void()>> jobs) {
  for (std::size_t i = next_++; i < jobs.size(); i = next_++) jobs[i]();
}

}  // namespace kjit
