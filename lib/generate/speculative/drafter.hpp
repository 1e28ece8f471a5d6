#pragma once

#include "engine/model_state.hpp"
#include "generate/task.hpp"

namespace kjit::models {

/// Proposes the tokens that speculative decoding checks. They change no output, so they may be anything.
class Drafter {
 public:
  virtual ~Drafter() = default;

  /// Whether it has anything to propose.
  virtual bool is_hopeful(const Task& /*task*/) const { return true; }

  /// Appends up to `most` ids, to follow the task's next token. That, and the drafts before it, may be under
  /// way.
  virtual void propose(const Task& /*task*/, int most, std::vector<int>& ids) const {
    ids.resize(ids.size() + most);
  }

  /// Before the target model's passes. It may put `drawn_id`s in the place of those that it proposed.
  virtual void run(StepPlan& /*step*/) {}

  /// After each of the target model's passes. `has_run` if that is of a step.
  virtual void follow(const Pass& /*pass*/, bool /*has_run*/) {}

  struct Work {
    int sequences = 0;
    int drafts = 0;
    int depth = 0;  // the most of one sequence
  };

  /// That a step's drafts take to make.
  virtual double microseconds(const Work& /*work*/) const { return 0; }

  bool reads_tokens = false;  // on the host
  Runner* runner = nullptr;   // of the model that drafts, if one does

  /// Hears of the drafts that a model draws: a task for each, its logits, and its token.
  std::function<void(std::span<const Task* const>, const ConstTensorView&, const ConstTensorView&)> on_draw;
};

/// Prompt lookup: proposes what followed the context's last three tokens when they last came.
std::unique_ptr<Drafter> context_drafter();

/// Proposes what a smaller model draws. The target must outlive these two.
std::unique_ptr<Drafter> model_drafter(const Model& own, detail::CacheState& target);

/// Proposes what a head on the target's hidden states draws.
std::unique_ptr<Drafter> trained_drafter(std::shared_ptr<const DrafterCheckpoint> own,
                                         std::shared_ptr<const detail::ModelState> weights,
                                         detail::CacheState& target);

}  // namespace kjit::models
