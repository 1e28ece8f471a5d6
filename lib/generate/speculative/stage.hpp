// What the drafters that run a model share.
#pragma once

#include "generate/sampler.hpp"
#include "generate/speculative/drafter.hpp"

namespace kjit::models {

/// One of a drafter's models. It has the target's numbers of pages and slots, so prefix caching, preemption
/// and taking tokens back need nothing more for it.
struct Stage {
  /// Its passes have at most `chunk` tokens, and keep their hidden states after the `taps`.
  Stage(std::shared_ptr<const detail::ModelState> weights, const detail::CacheState& target,
        const Runner::Links& links, int chunk, std::vector<int> taps = {});

  /// Gives the logits that the pieces want.
  ConstTensorView compute(Pass pass, std::optional<DecoderEngine> engine = DecoderEngine::composed);

  const CacheLayout layout;
  Runner runner;
};

/// A task's drafts in a step, and the piece that will check them.
struct Guess {
  int drafts() const { return part->drafts(); }

  /// That of the draft of this index.
  BatchSampler::Row row(int index) const {
    return {part->task.get(), piece->position + 1 + index, piece->shift};
  }

  /// The piece's token of this index, alone.
  Piece token(int index) const;

  const Piece* piece;
  StepPlan::Part* part;
};

/// Draws with the target's noise, so the two agree about as often as they can.
class SamplingDrafter : public Drafter {
 public:
  void run(StepPlan& step) final;

 protected:
  SamplingDrafter(detail::CacheState& target, int vocabulary)
      : target_{target}, sampler_{BatchSampler::of(target.runner, target.layout, vocabulary, true)} {}

  /// For a pass of the step. The guesses with the most drafts come first.
  virtual void draft(const Pass& pass, std::span<const Guess> guesses) = 0;

  /// `logits_of` gives those of the draft of an index, from the token before it, for each guess that has one.
  void draw_in_turn(std::span<const Guess> guesses, Reach reach,
                    const std::function<ConstTensorView(Pass, int index)>& logits_of);

  /// From a row for each draft, guess after guess.
  void draw_at_once(std::span<const Guess> guesses, const ConstTensorView& logits);

  detail::CacheState& target_;

 private:
  void draw(const ConstTensorView& logits, int later);
  int next_id() { return target_.layout.drawn_id(device::Drawn::draft, made_++); }

  const std::unique_ptr<BatchSampler> sampler_;
  int made_ = 0;  // in this step
};

}  // namespace kjit::models
