#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include <kjit/runtime/event.hpp>

#include "model/tensor_parallel/nccl_api.hpp"

namespace kjit::models {

/// How long a rank waits for the others: KJIT_RANK_TIMEOUT seconds, or 300.
std::chrono::seconds rank_patience();

/// A communicator, and a thread that aborts it if it fails or stands still. Its kernels then end, so whoever
/// waits for them wakes, and must ask `require_sound` before believing what they wrote.
class NcclLink {
 public:
  NcclLink(const Context& context, int rank, int count, const NcclId& id);
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;

  /// Every graph that has captured a sum must be gone.
  ~NcclLink();

  void sum(const TensorView& values, const Stream& stream);
  void sum_on_host(const TensorView& values);

  /// Starts the clock for what is queued on `stream`.
  void watch(const Stream& stream);
  void require_sound() const;

 private:
  using Clock = std::chrono::steady_clock;

  // These need the lock on calls.
  nccl::Result state() const;
  bool finish(nccl::Result result);
  void look_for_trouble();

  void note_failure(std::string reason);
  std::string failure() const;
  void keep_watch(const std::stop_token& stop);

  const nccl::Api& api_ = nccl::api();
  const std::chrono::seconds patience_ = rank_patience();
  const Context context_;
  const Stream stream_{context_};
  const Event watched_{context_};

  std::mutex calls_;  // NCCL takes one at a time
  nccl::Communicator* communicator_ = nullptr;
  std::optional<Clock::time_point> deadline_;

  mutable std::mutex failure_mutex_;
  std::string failure_;
  std::jthread watchdog_;
};

}  // namespace kjit::models
