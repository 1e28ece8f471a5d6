#include "core/fork_delay.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace kjit {
namespace {

std::mutex entrance;
std::atomic<int> inside = 0;

void before_fork() {
  entrance.lock();
  while (inside > 0) std::this_thread::sleep_for(std::chrono::milliseconds{1});
}

void after_fork() { entrance.unlock(); }

[[maybe_unused]] const int registered = ::pthread_atfork(before_fork, after_fork, after_fork);

}  // namespace

ForkDelay::ForkDelay() {
  const std::scoped_lock lock{entrance};
  ++inside;
}

ForkDelay::~ForkDelay() { --inside; }

}  // namespace kjit
