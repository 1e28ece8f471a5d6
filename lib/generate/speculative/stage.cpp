#include "generate/speculative/stage.hpp"

namespace kjit::models {
namespace {

CacheLayout layout_of_stage(CacheLayout layout, int chunk, std::vector<int> taps) {
  layout.chunk = chunk;
  layout.taps = std::move(taps);
  layout.least_spared_pages = 0;
  return layout;
}

}  // namespace

Stage::Stage(std::shared_ptr<const detail::ModelState> weights, const detail::CacheState& target,
             const Runner::Links& links, int chunk, std::vector<int> taps)
    : layout{layout_of_stage(target.layout, chunk, std::move(taps))},
      runner{std::move(weights), layout, target.runner.max_blocks, links} {}

ConstTensorView Stage::compute(Pass pass, std::optional<DecoderEngine> engine) {
  pass.reach = std::min(pass.reach, runner.config.reach_of(layout.max_context));
  pass.shared.clear();
  int rows = 0;
  for (Piece& piece : pass.pieces) {
    pass.tokens += piece.count;
    piece.first_row = std::exchange(rows, rows + piece.wanted);
  }
  const ConstTensorView logits = runner.buffers->begin_batch(rows);
  if (pass.tokens > 0 || !pass.slot_copies.empty()) runner.run(pass, engine);
  return logits;
}

Piece Guess::token(int index) const {
  Piece own = *piece;
  own.position += index;
  own.tokens += index;
  own.count = own.wanted = 1;
  if (index > 0) own.slot = *piece->slot_after(index - 1);
  own.first_snapshot = piece->slot_after(index);
  return own;
}

void SamplingDrafter::run(StepPlan& step) {
  made_ = 0;
  auto part = step.parts.begin();
  for (const Pass& pass : step.passes) {
    std::vector<Guess> guesses;
    for (const Piece& piece : pass.pieces) {
      if (part->drafts() > 0) guesses.push_back({&piece, &*part});
      ++part;
    }
    std::ranges::stable_sort(guesses, std::greater{}, &Guess::drafts);
    draft(pass, guesses);
  }
}

void SamplingDrafter::draw_in_turn(std::span<const Guess> guesses, Reach reach,
                                   const std::function<ConstTensorView(Pass, int index)>& logits_of) {
  if (guesses.empty()) return;
  std::vector<BatchSampler::Row> rows;
  for (const Guess& guess : guesses) rows.push_back(guess.row(0));
  sampler_->prepare_drafts(rows);
  for (int i = 0; i < guesses[0].drafts(); ++i) {
    Pass pass{.reach = reach};
    for (const Guess& guess : guesses) {
      if (i >= guess.drafts()) break;
      pass.pieces.push_back(guess.token(i));
      guess.part->ids[i + 1] = next_id();
    }
    draw(logits_of(std::move(pass), i), i);
  }
}

void SamplingDrafter::draw_at_once(std::span<const Guess> guesses, const ConstTensorView& logits) {
  std::vector<BatchSampler::Row> rows;
  for (const Guess& guess : guesses) {
    for (int i = 0; i < guess.drafts(); ++i) {
      rows.push_back(guess.row(i));
      guess.part->ids[i + 1] = next_id();
    }
  }
  sampler_->prepare_drafts(rows);
  draw(logits, 0);
}

void SamplingDrafter::draw(const ConstTensorView& logits, int later) {
  const ConstTensorView tokens =
      sampler_->draw_drafts(logits, made_ - static_cast<int>(logits.shape[0]), later);
  if (on_draw) on_draw(sampler_->owners().first(logits.shape[0]), logits, tokens);
}

}  // namespace kjit::models
