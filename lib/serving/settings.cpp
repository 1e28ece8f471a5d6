#include "serving/settings.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "core/text.hpp"
#include "kernels_src/recurrent/delta_rule_params.h"
#include "models/ranks/ranks_state.hpp"
#include "ops/spec_checks.hpp"
#include "runtime/context_state.hpp"

namespace kjit::serving {
namespace {

using models::DeviceMemory;
using models::page_tokens;

constexpr int most_sequences = models::max_sequences / 2;
constexpr int most_chunk = 8192;

/// Its logits, their counts, and the sampler's mask and workspace.
std::int64_t row_bytes(const models::ModelConfig& config) { return std::int64_t{9} * config.vocabulary; }

/// At most, for each token of a step.
std::int64_t scratch_bytes(const models::ModelConfig& config) {
  int widest = config.hidden;
  for (const auto* step : config.steps_of<models::Projection>()) widest = std::max(widest, step->outputs);
  for (const auto* step : config.steps_of<models::Latent>())
    widest = std::max(widest, step->query_heads * step->head_dim);
  std::int64_t of_experts = 0;
  for (const auto* step : config.steps_of<models::Mixture>())
    of_experts = std::int64_t{3} * step->routing.top_k * (config.hidden + step->width);
  return std::int64_t{12} * widest + of_experts;
}

/// Of recurrent state: the sequences', and those that keep prefixes.
int slots_for(int sequences, bool saves_states) {
  return sequences + (saves_states ? std::max(sequences / 4, std::min(sequences, 8)) : 0);
}

/// What a large batch and a large step may take of the room. They only add speed, so the pages of one long
/// request come first.
std::int64_t spare_room(const models::ModelConfig& config, const SchedulerOptions& options,
                        std::int64_t room) {
  constexpr int long_context = 1 << 16;
  const CacheOptions one{
      .sequences = 1,
      .max_context = options.max_context.value_or(std::min(config.max_positions, long_context)),
      .tokens = options.tokens,
      .dtype = options.dtype};
  const std::int64_t pages = DeviceMemory::bytes(config, {config, one}) - DeviceMemory::slot_bytes(config);
  return std::max(room - pages, options.max_context || options.tokens ? 0 : room / 6);
}

int usual_chunk(const models::ModelConfig& config, std::int64_t bytes) {
  const auto fitting = std::clamp<std::int64_t>(bytes / scratch_bytes(config), 256, most_chunk);
  return static_cast<int>(std::bit_floor<std::uint64_t>(fitting));
}

int usual_sequences(const models::ModelConfig& config, bool saves_states, std::int64_t bytes) {
  const std::int64_t row = row_bytes(config);
  const std::int64_t slot = DeviceMemory::slot_bytes(config);
  int sequences = 1024;
  while (sequences > 1 && sequences * row + slots_for(sequences, saves_states) * slot > bytes) --sequences;
  return sequences;
}

/// The most that fit, and that the sequences can use.
int usual_tokens(const models::ModelConfig& config, CacheOptions options, std::int64_t room) {
  room -= options.sequences * row_bytes(config) + options.chunk * scratch_bytes(config);
  options.max_context = options.max_context.value_or(config.max_positions);
  int fitting = 0;
  for (int too_many = models::CacheLayout{config, options}.tokens / page_tokens + 1;
       too_many - fitting > 1;) {
    const int pages = std::midpoint(fitting, too_many);
    options.tokens = pages * page_tokens;
    (DeviceMemory::bytes(config, {config, options}) <= room ? fitting : too_many) = pages;
  }
  return fitting * page_tokens;
}

void require_invariant_engine(const SchedulerOptions& options) {
  if (options.engine == DecoderEngine::megakernel)
    fail(
        "engine: batch_invariant needs composed, since the megakernel's bits are not those of larger "
        "batches");
  ops::require_range("chunk", options.chunk.value_or(INT32_MAX), device::delta_chunk, INT32_MAX,
                     "with batch_invariant");
}

}  // namespace

Settings::Settings(const models::ModelConfig& config, const SchedulerOptions& options,
                   std::optional<std::int64_t> its_room)
    : room{its_room},
      cache{.max_context = options.max_context,
            .tokens = options.tokens,
            .dtype = options.dtype,
            .engine = options.engine,
            .max_blocks = options.max_blocks.value_or(INT32_MAX)},
      extras{.batch_invariant = options.batch_invariant} {
  ops::require_range("max_blocks", *cache.max_blocks, 1, INT32_MAX);
  if (options.engine) models::require_possible(*options.engine, room.has_value());
  if (options.batch_invariant) require_invariant_engine(options);
  if (options.batch_invariant && room) cache.engine = DecoderEngine::composed;

  const std::int64_t spare = room ? spare_room(config, options, *room) : 0;
  const int usual = room ? usual_chunk(config, spare / 3) : 128;
  cache.chunk = options.chunk.value_or(
      room ? std::max(usual, std::min(options.sequences.value_or(1), most_chunk)) : usual);

  // Each needs a page, and a token of every step.
  const int possible = std::min(models::CacheLayout{config, cache}.tokens / page_tokens, cache.chunk);
  const bool saves_states = options.reuse_prefixes && !config.steps_of<models::Delta>().empty();
  const int fitting =
      room ? usual_sequences(config, saves_states, std::min(*room / 12 * 5, spare / 4 * 3)) : 16;
  rules = {options.sequences.value_or(std::min(fitting, options.tokens ? possible : cache.chunk)),
           options.reuse_prefixes};
  ops::require_range("sequences", rules.sequences, 1, most_sequences);
  cache.sequences = slots_for(rules.sequences, saves_states);

  const int tokens = options.tokens ? round_up(*options.tokens, page_tokens)
                     : room         ? usual_tokens(config, cache, *room)
                                    : std::max(options.max_context.value_or(0), 1 << 16);
  cache.tokens = tokens;
  cache.max_context =
      options.max_context.value_or(std::min(config.max_positions, std::max<int>(tokens, page_tokens)));
  if (*cache.max_context <= tokens) return;
  if (options.tokens)
    fail("max_context: a request of {} tokens would not fit a cache of {}", *cache.max_context, tokens);
  throw OutOfMemory{
      CUDA_ERROR_OUT_OF_MEMORY,
      fmt::format("there is no room for a request of {} tokens: with {} sequences, {} hold a cache of {}",
                  *cache.max_context, rules.sequences, format_bytes(*room), tokens)};
}

Settings Settings::of(const detail::ModelState& model, const SchedulerOptions& options,
                      std::int64_t most_room) {
  if (!model.on_gpu) return {model.config, options, {}};
  const Context& gpu = model.on_gpu->context();
  gpu.pool().trim();
  const auto room = [&] { return std::min<std::int64_t>(state_of(gpu).free_bytes() / 10 * 9, most_room); };
  if (!model.config.ranks) return {model.config, options, room()};
  // All have the least that any has, once all have loaded. Some may share a GPU.
  detail::RanksState& ranks = state_of(*model.config.ranks);
  const std::int64_t own = state_of(gpu).identity();
  const std::int64_t sharing = std::ranges::count(ranks.gather(own), own);
  return {model.config, options, std::ranges::min(ranks.gather(room() / sharing))};
}

std::vector<int> Settings::pass_sizes(const models::ModelConfig& config) const {
  std::vector<int> sizes;
  for (const int width : models::megakernel_widths) {
    const bool wanted = cache.engine ? cache.engine == DecoderEngine::megakernel
                                     : models::megakernel_is_faster(config, width);
    if (wanted) sizes.push_back(width);
  }
  return sizes;
}

}  // namespace kjit::serving
