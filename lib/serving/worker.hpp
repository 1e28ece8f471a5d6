// A scheduler's thread. It queues each step before it waits for the tokens of the one before, so the GPU
// always has work. A step's draw is queued only after that, since masks and penalties need those tokens.
#pragma once

#include "serving/inbox.hpp"
#include "serving/row_drawer.hpp"
#include "serving/settings.hpp"

namespace kjit::serving {

class Worker {
 public:
  Worker(std::shared_ptr<const detail::ModelState> model, const Settings& settings,
         std::shared_ptr<Inbox> inbox);

  const Settings& settings() const { return settings_; }
  DecoderEngine engine() const { return engine_; }

  /// Until the inbox is closed. It then ends every task.
  void run() noexcept;

 private:
  void read_mail();
  void step();

  /// Passes on the token of a row of the latest draw, or with no row the task's end alone.
  void deliver(const Task& task, std::optional<int> row = {});

  /// For one that has ended between two steps.
  void dismiss(Task& task);

  const Settings settings_;
  DecoderEngine engine_ = DecoderEngine::reference;
  std::shared_ptr<Inbox> inbox_;
  detail::CacheState cache_;
  const std::optional<Ranks>& ranks_ = cache_.model->config.ranks;
  Policy policy_;
  std::unique_ptr<RowDrawer> drawer_ = RowDrawer::of(cache_);
  std::unordered_map<std::uint64_t, std::shared_ptr<Task>> unfinished_;
};

}  // namespace kjit::serving
