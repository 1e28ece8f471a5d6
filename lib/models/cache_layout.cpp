#include "models/cache_layout.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "models/formats/scheme.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::models {
namespace {

int at_most_all(std::int64_t tokens) {
  return static_cast<int>(std::min<std::int64_t>(tokens, max_model_positions));
}

}  // namespace

CacheLayout::CacheLayout(const ModelConfig& config, const CacheOptions& options, const CacheExtras& extras)
    : sequences{options.sequences},
      spare_slots{extras.spare_slots},
      max_context{options.max_context.value_or(std::min(config.max_positions, 8192))},
      dtype{options.dtype},
      chunk{options.chunk},
      batch_invariant{extras.batch_invariant},
      recurrent{!config.steps_of<Delta>().empty()} {
  ops::require_range("sequences", sequences, 1, max_sequences);
  ops::require_range("max_context", max_context, 1, config.max_positions,
                     "the model's max_position_embeddings");
  ops::require_dtype("dtype", dtype, {DType::bf16, DType::e4m3});
  if (dtype != DType::bf16 && !config.steps_of<Latent>().empty())
    fail("dtype: a cache for latent attention must be bf16");
  if (dtype != DType::bf16 && config.scheme && config.scheme->scales_cache)
    fail("dtype: the checkpoint's kv_cache_scheme has scales that an FP8 cache would not apply; use bf16");
  ops::require_range("chunk", chunk, 1, ops::max_tokens);
  chunk = std::min(chunk, at_most_all(std::int64_t{sequences} * max_context));
  tokens = options.tokens.value_or(at_most_all(std::int64_t{sequences} * pages_per_sequence() * page_tokens));
  ops::require_range("tokens", tokens, 1, max_model_positions);
  tokens = round_up(tokens, page_tokens);

  for (const Attention* attention : config.steps_of<Attention>()) {
    if (group_of(*attention) < std::ssize(groups)) continue;
    const int window = attention->window;
    // A sequence has its window, a page to cut back into, part of a page at each end, and its share of a
    // pass.
    const std::int64_t most =
        std::int64_t{sequences} * (ceil_div(window, page_tokens) + 3) + ceil_div(chunk, page_tokens);
    const bool roomy = window > 0 && most <= tokens / page_tokens;
    groups.push_back({window, roomy ? static_cast<int>(most) : tokens / page_tokens, roomy});
  }
}

int CacheLayout::group_of(const Attention& attention) const {
  return static_cast<int>(std::ranges::find(groups, attention.window, &Group::window) - groups.begin());
}

int CacheLayout::pages_per_sequence() const { return ceil_div(max_context, page_tokens); }

}  // namespace kjit::models
