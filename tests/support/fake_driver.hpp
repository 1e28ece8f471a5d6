#pragma once

#include <atomic>
#include <cstddef>
#include <string>
#include <vector>

#include "driver/api.hpp"

namespace kjit::test {

/// Stands in for libcuda while it lives: two H100s whose memory is the host's and whose kernels do nothing.
class FakeDriver {
 public:
  FakeDriver();
  FakeDriver(const FakeDriver&) = delete;
  FakeDriver& operator=(const FakeDriver&) = delete;
  ~FakeDriver();

  struct Launch {
    CUlaunchConfig config;
    std::vector<CUlaunchAttributeID> attributes;
    CUcontext context;
  };

  static constexpr std::size_t memory_bytes = 1U << 20U;

  static inline thread_local std::vector<CUcontext> context_stack;
  std::vector<Launch> launches;
  int version = 13000;
  int largest_cluster = 16;
  bool has_pools = true;
  bool another_thread_captures = false;  // so that making a pool is refused, unless this thread is relaxed
  std::atomic<bool> work_ends = true;    // as an event sees it
  static inline thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::atomic<int> retained_contexts = 0;
  std::atomic<int> live_objects = 0;
  std::atomic<int> calls_without_context = 0;

 private:
  driver::Api api_;
};

}  // namespace kjit::test
