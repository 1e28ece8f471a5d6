#include "kv_cache/layout.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "core/text.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::models {
namespace {

/// Past some hundreds of tokens a step is bound by arithmetic, and drafts gain nothing.
constexpr int most_drafts_in_step = 512;

/// Reading a layer's shared keys apart takes four more kernels, and L2 would have served some of the repeats.
constexpr int least_spared_bytes = 96 << 20;

int at_most_all(std::int64_t tokens) {
  return static_cast<int>(std::min<std::int64_t>(tokens, max_model_positions));
}

}  // namespace

DType parse_cache_dtype(std::string_view name) {
  const std::string plain = lowercase(trim(name));
  if (plain == "bf16" || plain == "bfloat16") return DType::bf16;
  if (plain == "e4m3" || plain == "fp8") return DType::e4m3;
  fail("a cache's dtype: expected bf16 or e4m3, got {}", quote(name));
}

CacheLayout::CacheLayout(const ModelConfig& config, const CacheOptions& options, const CacheExtras& extras)
    : sequences{options.sequences},
      drafts{extras.drafts},
      max_context{options.max_context.value_or(std::min(config.max_positions, 8192))},
      dtype{options.dtype},
      chunk{options.chunk},
      batch_invariant{extras.batch_invariant},
      taps{extras.taps} {
  ops::require_range("sequences", sequences, 1, max_sequences);
  ops::require_range("max_context", max_context, 1, config.max_positions,
                     "the model's max_position_embeddings");
  ops::require_dtype("dtype", dtype, {DType::bf16, DType::e4m3});
  ops::require_range("chunk", chunk, 1, ops::max_tokens);
  chunk = std::min(chunk, at_most_all(std::int64_t{sequences} * max_context));
  tokens = options.tokens.value_or(at_most_all(std::int64_t{sequences} * pages_per_sequence() * page_tokens));
  ops::require_range("tokens", tokens, 1, max_model_positions);
  tokens = round_up(tokens, page_tokens);
  const int spare_rows = std::max(std::min(sequences * drafts, most_drafts_in_step), extras.scoring_rows);
  rows = padded_batch(std::min(sequences + spare_rows, chunk));
  for (const int layer : taps) ops::require_range("taps", layer, -1, std::ssize(config.layers) - 1);
  add(config, extras.reuses_prefixes);
  if (extras.draft_config != nullptr) add(*extras.draft_config, extras.reuses_prefixes);
  for (const Attention* step : config.ops_of<Attention>()) {
    if (extras.reuses_prefixes && !batch_invariant && sequences > 1 && step->sees_all_before())
      least_spared_pages = static_cast<int>(ceil_div<std::int64_t>(
          least_spared_bytes, std::int64_t{2} * page_tokens * step->key_rows() * size_of(dtype)));
  }
  if (dtype == DType::e4m3 && !batch_invariant)  // widened keys give other bits
    wide_pages = std::min(pages_per_sequence() + chunk / page_tokens, tokens / page_tokens);
  const auto on_host = [&](int count) {
    return at_most_all(static_cast<std::int64_t>(extras.host_share * count));
  };
  for (Group& group : groups) group.host_pages = on_host(group.pages);
  if (recurrent) host_slots = on_host(sequences);
  drafting = recurrent && drafts > 0 ? std::min(extras.drafting, sequences) : sequences;
}

void CacheLayout::add(const ModelConfig& config, bool reuses_prefixes) {
  if (dtype != DType::bf16 && !config.ops_of<Mla>().empty())
    fail("dtype: a cache for latent attention must be bf16");
  recurrent |= config.is_recurrent();
  for (const auto& [op, state] : config.states()) {
    const int window = state.window;
    if (state.of_token.empty() || group_of(window) < std::ssize(groups)) continue;
    // A sequence has its window, a page to cut back into, part of a page at each end, and its share of a
    // pass.
    const std::int64_t most =
        std::int64_t{sequences} * (ceil_div(window, page_tokens) + 3) + ceil_div(chunk, page_tokens);
    const bool roomy = window > 0 && most <= tokens / page_tokens;
    // The windows of earlier requests wait there for their next turn, in up to a quarter of the cache.
    const std::int64_t wanted =
        reuses_prefixes ? std::min<std::int64_t>(4 * most, tokens / page_tokens / 4) : 0;
    groups.push_back(
        {window, roomy ? static_cast<int>(std::max(most, wanted)) : tokens / page_tokens, roomy});
  }
}

int CacheLayout::group_of(int window) const {
  return static_cast<int>(std::ranges::find(groups, window, &Group::window) - groups.begin());
}

}  // namespace kjit::models
