// A scheduler's thread: the loop, between an inbox and the replies.
#pragma once

#include "generate/inbox.hpp"
#include "generate/loop.hpp"

namespace kjit::models {

class Worker {
 public:
  Worker(const Model& model, Settings settings, std::shared_ptr<Inbox> inbox);

  const Settings& settings() const { return settings_; }
  DecoderEngine engine() const { return engine_; }

  /// Until the inbox is closed. It then ends every task.
  void run() noexcept;

 private:
  void read_mail();
  void publish() const { inbox_->publish(loop_.policy.counts(), loop_.policy.draft_counts()); }

  /// Passes on so many of a task's latest tokens, and any end.
  void deliver(Task& task, int tokens = 0);

  const Settings settings_;
  DecoderEngine engine_ = DecoderEngine::reference;
  std::shared_ptr<Inbox> inbox_;
  Loop loop_;
  const std::optional<Ranks>& ranks_ = loop_.cache.config.ranks;
  std::unordered_map<std::uint64_t, std::shared_ptr<Task>> unfinished_;
};

}  // namespace kjit::models
