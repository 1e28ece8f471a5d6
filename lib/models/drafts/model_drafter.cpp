#include "models/drafts/model_drafter.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/fail.hpp"

namespace kjit::models {
namespace {

DecoderSettings settings_for(const Model& model, const DecoderSettings& checker) {
  return {state_of(model).config,
          {.max_context = std::min(*checker.cache.max_context, model.max_context()),
           .chunk = checker.cache.chunk,
           .max_blocks = checker.cache.max_blocks,
           .drafts = checker.drafts},
          state_of(model).on_gpu.has_value()};
}

/// Roughly, on an H100: reading the weights, and each layer's exchanges.
double step_microseconds(const ModelConfig& config) {
  const std::int64_t bytes = config.projection_bytes() + config.head.weight->bytes();
  return static_cast<double>(bytes) / 3.2e6 + 7.0 * static_cast<double>(config.layers.size());
}

}  // namespace

void require_same_tokens(const ModelConfig& config, const Model& draft_model) {
  constexpr int most_padding = 1024;
  if (std::abs(config.vocabulary - draft_model.vocabulary()) <= most_padding) return;
  fail("draft_model: it must have the model's tokenizer, but their vocabularies have {} and {} tokens",
       draft_model.vocabulary(), config.vocabulary);
}

ModelDrafter::ModelDrafter(const Model& model, const detail::DecoderState& checker)
    : own_{model, settings_for(model, checker.settings)},
      shared_vocabulary_{std::min(model.vocabulary(), checker.config.vocabulary)},
      cost_{step_microseconds(own_.config) / step_microseconds(checker.config)} {}

bool ModelDrafter::is_hopeful(std::span<const int> context) {
  return std::ssize(context) + own_.settings.drafts <= own_.cache.layout.max_context;
}

std::vector<int> ModelDrafter::propose(std::span<const int> context, int next, int most,
                                       const ops::Draw& how) {
  const auto keep_to_shared = [&](std::vector<int>& tokens) {
    std::ranges::replace_if(
        tokens, [&](int token) { return token >= shared_vocabulary_; }, 0);
  };
  std::vector<int> news{context.begin() + own_.position(), context.end()};
  news.push_back(next);
  keep_to_shared(news);
  own_.feed(news, own_.checks_drafts && std::ssize(news) <= own_.settings.drafts + 1);

  std::vector<int> drafts;
  const auto hear = [&](int token) {
    drafts.push_back(token);
    return true;
  };
  own_.try_out([&] {
    while (std::ssize(drafts) < most - 1)
      own_.draw_and_step(how, {most - 1 - static_cast<int>(drafts.size()), {}, hear, false});
    drafts.push_back(own_.draw(how));
  });
  keep_to_shared(drafts);
  return drafts;
}

}  // namespace kjit::models
