#include "models/drafts/speculation.hpp"

#include <algorithm>

#include "models/drafts/context_drafter.hpp"

namespace kjit::models {
namespace {

constexpr double check_cost = 0.6;  // beyond a step; large models pay less

/// In steps: each token of a pass reads its own experts.
double cost_of_a_token(const ModelConfig& config) {
  std::int64_t chosen = 0;
  for (const Mixture* step : config.steps_of<Mixture>())
    chosen += (step->gate_up->bytes() + step->down->bytes()) / step->routing.experts * step->routing.top_k;
  return static_cast<double>(chosen) /
         static_cast<double>(config.projection_bytes() + config.head.weight->bytes());
}

}  // namespace

Speculation::Speculation(detail::DecoderState& decoder, const std::optional<Model>& draft_model)
    : decoder_{decoder}, token_cost_{cost_of_a_token(decoder.config)} {
  if (draft_model) {
    drafter_ = std::make_unique<ModelDrafter>(*draft_model, decoder);
  } else {
    drafter_ = std::make_unique<ContextDrafter>();
  }
}

bool Speculation::is_due() {
  return decoder_.checks_drafts && !backoff_.is_paused() &&
         decoder_.cache.ledger.can_step(decoder_.sequence, decoder_.settings.drafts + 1) &&
         drafter_->is_hopeful(decoder_.context());
}

std::optional<int> Speculation::advance(std::optional<int> first, const ops::Draw& how, const Run& run) {
  std::vector<int> tokens{first ? *first : decoder_.draw(how)};
  try {
    if (const int most = std::min(run.most - 1, decoder_.settings.drafts); most > 0)
      std::ranges::copy(drafter_->propose(decoder_.context(), tokens[0], most, how),
                        std::back_inserter(tokens));
    const auto [accepted, next] = decoder_.check(tokens, how, run.hear);
    const int drafts = static_cast<int>(tokens.size()) - 1;
    counts.checked += drafts;
    counts.accepted += accepted;
    if (next && drafts > 0) backoff_.learn(accepted - check_cost - drafts * (token_cost_ + drafter_->cost()));
    return next;
  } catch (...) {
    drafter_->reset();  // it may have a token that the context lacks
    throw;
  }
}

void Speculation::reset() {
  drafter_->reset();
  backoff_ = {};
}

}  // namespace kjit::models
