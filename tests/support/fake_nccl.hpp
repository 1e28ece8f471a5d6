#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "model/tensor_parallel/nccl_api.hpp"

namespace kjit {

struct nccl::Communicator {
  struct Call {
    bool operator==(const Call&) const = default;

    std::size_t count;
    Type type;
    bool captured;
  };

  enum Stage { open, finalized, destroyed, aborted };

  int rank;
  int count;
  NcclId id;
  std::vector<Call> calls{};
  std::atomic<Stage> stage = open;
  std::atomic<int> polls_left = 0;  // until the latest call has ended
  std::atomic<bool> entered = false;
};

namespace test {

/// Stands in for NCCL while it lives. It sums nothing, and notes each call that breaks a rule of NCCL's
/// guide.
class FakeNccl {
 public:
  FakeNccl();
  FakeNccl(const FakeNccl&) = delete;
  FakeNccl& operator=(const FakeNccl&) = delete;
  ~FakeNccl();

  /// Once all ranks have ended: with the rules that hold between them.
  std::vector<std::string> broken_rules() const;

  std::mutex mutex;
  std::deque<nccl::Communicator> communicators;
  std::vector<std::string> broken;
  std::atomic<bool> stalls = false;        // no call ends
  std::atomic<bool> peer_is_lost = false;  // an asynchronous error
};

}  // namespace test
}  // namespace kjit
