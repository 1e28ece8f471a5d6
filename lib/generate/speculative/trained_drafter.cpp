// After each of the target's passes, one stage caches what the drafter makes of its hidden states. Drafts
// write only past those, in the places that the next such pass writes again.

#include "generate/pass_cost.hpp"
#include "generate/speculative/spreader.hpp"
#include "generate/speculative/stage.hpp"

namespace kjit::models {
namespace {

class TrainedDrafter final : public SamplingDrafter {
 public:
  TrainedDrafter(std::shared_ptr<const DrafterCheckpoint> checkpoint,
                 std::shared_ptr<const detail::ModelState> weights, detail::CacheState& target)
      : SamplingDrafter{target, checkpoint->config.vocabulary(target.config)},
        checkpoint_{std::move(checkpoint)},
        weights_{std::move(weights)} {
    runner = &draft_.runner;
    if (config_.markov)
      markov_.emplace(weights_, target, Runner::Links{&*config_.markov, runner}, most_tokens_);
    if (config_.confidence)
      confidence_.emplace(weights_, target, Runner::Links{&*config_.confidence, runner}, most_tokens_);
  }

  double microseconds(const Work& work) const override {
    return config_.block > 0 ? cost_.microseconds(work.drafts + work.sequences * config_.first_scoring)
                             : work.depth * cost_.microseconds(work.sequences);
  }

  void follow(const Pass& pass, bool /*has_run*/) override {
    Pass own{pass.pieces, pass.copies, pass.reach};
    for (Piece& piece : own.pieces) piece.wanted = 0;
    context_.compute(std::move(own));
  }

 private:
  void draft(const Pass& pass, std::span<const Guess> guesses) override {
    if (guesses.empty()) return;
    runner->buffers->prepare({.copies = pass.copies});
    if (config_.block > 0) return draft_blocks(guesses, pass.reach);
    draw_in_turn(guesses, pass.reach, [&](Pass next, int /*index*/) {
      return spread_(draft_.compute(std::move(next), target_.usual_engine));
    });
  }

  using Block = std::array<int, device::max_drawn_tokens>;

  /// A piece for each guess, with a row for each draft. `fill` writes its tokens, which last until the next
  /// call.
  Pass blocks_of(std::span<const Guess> guesses, Reach reach, const auto& fill) {
    blocks_.resize(guesses.size());
    Pass pass{.reach = reach};
    for (const Guess& guess : guesses) {
      Block& tokens = blocks_[pass.pieces.size()];
      tokens.fill(config_.mask_token);
      fill(tokens, guess.part->ids);
      Piece& piece = pass.pieces.emplace_back(*guess.piece);
      piece.tokens = tokens.data();
      piece.wanted = guess.drafts();
      piece.count = piece.wanted + config_.first_scoring;
    }
    return pass;
  }

  void draft_blocks(std::span<const Guess> guesses, Reach reach) {
    const auto anchor = [](Block& tokens, const std::vector<int>& ids) { tokens[0] = ids[0]; };
    const ConstTensorView logits = draft_.compute(blocks_of(guesses, reach, anchor), target_.usual_engine);
    if (markov_) {
      std::vector<int> first_rows{0};
      for (const Guess& guess : guesses.first(guesses.size() - 1))
        first_rows.push_back(first_rows.back() + guess.drafts());
      spread_.take_rows(std::move(first_rows));
      draw_in_turn(guesses, reach, [&](Pass next, int index) {
        return spread_(logits, markov_->compute(std::move(next)), index);
      });
    } else {
      draw_at_once(guesses, spread_(logits));
    }
    // The host must wait for these, and a few drafts cost too little to be worth it.
    if (confidence_ && (logits.shape[0] > device::megakernel::max_tokens || on_draw)) weigh(guesses, reach);
  }

  void weigh(std::span<const Guess> guesses, Reach reach) {
    const auto tokens_before = [&](Block& tokens, const std::vector<int>& ids) {
      std::copy(ids.begin(), ids.end() - 1, &tokens[config_.first_scoring]);
    };
    const std::vector<float> logits =
        runner->to_host(confidence_->compute(blocks_of(guesses, reach, tokens_before)));
    auto next = logits.begin();
    for (const Guess& guess : guesses) {
      for (int i = 0; i < guess.drafts(); ++i) {
        const double chance = 1 / (1 + std::exp(-(*next++ + config_.confidence_bias)));
        guess.part->chances.push_back(std::isnan(chance) ? 0 : static_cast<float>(chance));
      }
    }
  }

  std::vector<int> own_taps() const {
    return config_.confidence ? std::vector{static_cast<int>(config_.draft.layers.size()) - 1}
                              : std::vector<int>{};
  }

  const std::shared_ptr<const DrafterCheckpoint> checkpoint_;
  const DrafterConfig& config_ = checkpoint_->config;
  const std::shared_ptr<const detail::ModelState> weights_;
  const int most_tokens_ = target_.layout.rows;
  Stage draft_{weights_, target_, {&config_.draft, &target_.runner}, most_tokens_, own_taps()};
  Stage context_{
      weights_, target_, {&config_.context, &target_.runner, &draft_.runner}, target_.layout.chunk};
  std::optional<Stage> markov_;
  std::optional<Stage> confidence_;
  Spreader spread_{config_, target_};
  const PassCost cost_{config_.draft, target_.layout.dtype};
  std::vector<Block> blocks_;
};

}  // namespace

std::unique_ptr<Drafter> trained_drafter(std::shared_ptr<const DrafterCheckpoint> own,
                                         std::shared_ptr<const detail::ModelState> weights,
                                         detail::CacheState& target) {
  return std::make_unique<TrainedDrafter>(std::move(own), std::move(weights), target);
}

}  // namespace kjit::models
