#pragma once

#include "engine/runner.hpp"
#include "generate/task.hpp"

namespace kjit::models {

/// Proposes the tokens that speculative decoding checks. They change no output, so they may be anything.
class Drafter {
 public:
  virtual ~Drafter() = default;

  bool is_due(const Task& task) const { return !task.backoff.is_paused() && is_hopeful(task); }

  /// Appends up to `most` ids, to follow the task's next token. That, and the drafts before it, may be under
  /// way.
  virtual void propose(const Task& task, int most, std::vector<int>& ids) const = 0;

  /// Before the target model's passes. It may put `drawn_id`s in the place of those that it proposed.
  virtual void run(StepPlan& /*step*/) {}

  /// For a pass of the target model that is no step's.
  virtual void follow(const Pass& /*pass*/) {}

  /// In the target model's steps.
  double saving(int drafts, int accepted) const { return accepted - check_cost - drafts * draft_cost; }

  bool reads_tokens = false;  // on the host
  double check_cost = 0;
  double draft_cost = 0;

 private:
  virtual bool is_hopeful(const Task& task) const = 0;
};

/// Prompt lookup: proposes what followed the context's last three tokens when they last came.
std::unique_ptr<Drafter> context_drafter();

/// Proposes what a smaller model draws. Both draw with the same noise, so they agree about as often as they
/// can.
std::unique_ptr<Drafter> model_drafter(Runner& own, const ModelConfig& target, const CacheLayout& layout,
                                       std::optional<DecoderEngine> engine);

}  // namespace kjit::models
