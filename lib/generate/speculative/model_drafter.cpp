// A draft model takes every token that the target does.

#include "generate/pass_cost.hpp"
#include "generate/speculative/stage.hpp"

namespace kjit::models {
namespace {

class ModelDrafter final : public SamplingDrafter {
 public:
  ModelDrafter(const Model& own, detail::CacheState& target)
      : SamplingDrafter{target, std::min(config_of(own).vocabulary, target.config.vocabulary)},
        own_{detail::Access::state(own), target, {.source = &target.runner}, target.layout.chunk} {
    runner = &own_.runner;
  }

  bool is_hopeful(const Task& task) const override {
    return task.length() + own_.layout.drafts <= runner->config.max_positions;
  }

  double microseconds(const Work& work) const override {
    return work.depth * cost_.microseconds(work.sequences);
  }

  void follow(const Pass& pass, bool has_run) override {
    if (!has_run)
      take({pass.pieces, pass.copies, pass.reach},
           pass.tokens == 1 ? target_.usual_engine : DecoderEngine::composed);
  }

 private:
  /// Single tokens get logits, which makes them a usual step of decoding.
  void take(Pass pass, std::optional<DecoderEngine> engine) {
    for (Piece& piece : pass.pieces) piece.wanted = piece.count == 1 ? 1 : 0;
    own_.compute(std::move(pass), engine);
  }

  void draft(const Pass& pass, std::span<const Guess> guesses) override {
    const std::optional<DecoderEngine> engine = target_.usual_engine;
    Pass plain{pass.pieces, pass.copies, pass.reach};
    plain.slot_copies = pass.slot_copies;
    std::erase_if(plain.pieces, [](const Piece& piece) { return piece.wanted > 1 && piece.first_snapshot; });
    take(std::move(plain), engine);

    // A guess's last draft goes with the others' next tokens.
    const auto with_last_drafts = [&](Pass next, int index) {
      const std::int64_t rows = std::ssize(next.pieces);
      for (const Guess& guess : guesses) {
        if (guess.drafts() == index) next.pieces.push_back(guess.token(index));
      }
      return own_.compute(std::move(next), engine).slice(0, 0, rows);
    };
    draw_in_turn(guesses, pass.reach, with_last_drafts);
    if (!guesses.empty()) with_last_drafts({.reach = pass.reach}, guesses[0].drafts());
  }

  Stage own_;
  const PassCost cost_{own_.runner.config, own_.layout.dtype};
};

}  // namespace

std::unique_ptr<Drafter> model_drafter(const Model& own, detail::CacheState& target) {
  return std::make_unique<ModelDrafter>(own, target);
}

}  // namespace kjit::models
