#include "generate/settings.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/math.hpp"
#include "core/text.hpp"
#include "kernels_src/recurrent/sequences.h"
#include "model/tensor_parallel/ranks_state.hpp"
#include "ops/spec_checks.hpp"
#include "runtime/context_state.hpp"

namespace kjit::models {
namespace {

constexpr int most_sequences = max_sequences / 2;
constexpr int most_chunk = 8192;

/// At most, for each token of a step.
std::int64_t scratch_bytes(const ModelConfig& config) {
  int widest = config.hidden;
  for (const auto* step : config.ops_of<Projection>()) widest = std::max(widest, step->outputs);
  for (const auto* step : config.ops_of<Mla>()) widest = std::max(widest, step->query_heads * step->head_dim);
  std::int64_t of_experts = 0;
  for (const auto* step : config.ops_of<Moe>())
    of_experts = std::int64_t{3} * step->routing.top_k * (config.hidden + step->width);
  return std::int64_t{12} * widest + of_experts;
}

/// Of recurrent state: the sequences', and those that keep prefixes.
int slots_for(int sequences, bool saves_states) {
  return sequences + (saves_states ? std::max(sequences / 4, std::min(sequences, 8)) : 0);
}

/// The bytes that a model and its drafter take together.
class Needs {
 public:
  Needs(const ModelConfig& config, const CacheExtras& extras, bool all_draft)
      : config_{config}, extras_{extras}, all_draft_{all_draft} {}

  /// Its logits, their counts, and the sampler's mask, workspace and biases.
  std::int64_t row() const {
    return of_both([](const ModelConfig& each) { return std::int64_t{9} * each.vocabulary; }) +
           std::int64_t{sizeof(device::Bias)} * std::min(config_.vocabulary, most_biases);
  }
  std::int64_t token() const {
    return of_both(scratch_bytes) + 14 * std::ssize(extras_.taps) * config_.hidden;
  }

  /// Recurrent state leaves room for fewer sequences, and the drafts of a large batch gain little.
  int drafting(int sequences) const {
    return all_draft_ ? sequences : std::min(sequences, std::max(sequences / 8, 16));
  }

  std::int64_t states(int sequences, bool saves_states) const {
    const int slots = slots_for(sequences, saves_states);
    return slot_bytes_ *
           (slots + (drafting(sequences) < sequences ? drafting(sequences) : slots) * extras_.drafts);
  }

  std::int64_t storage(const CacheLayout& layout) const {
    return of_both([&](const ModelConfig& each) { return DeviceStorage::bytes(each, layout); });
  }

  CacheLayout layout(const CacheOptions& options) const { return {config_, options, extras_}; }

 private:
  std::int64_t of_both(const std::function<std::int64_t(const ModelConfig&)>& bytes) const {
    return bytes(config_) + (extras_.draft_config != nullptr ? bytes(*extras_.draft_config) : 0);
  }

  const ModelConfig& config_;
  const CacheExtras& extras_;
  bool all_draft_;
  std::int64_t slot_bytes_ = of_both([](const ModelConfig& each) { return DeviceStorage::slot_bytes(each); });
};

/// What a large batch and a large step may take of the room. They only add speed, so the pages of one long
/// request come first.
std::int64_t spare_room(const Needs& needs, const SchedulerOptions& options, int max_positions,
                        std::int64_t room) {
  constexpr int long_context = 1 << 16;
  const CacheOptions one{.sequences = 1,
                         .max_context = options.max_context.value_or(std::min(max_positions, long_context)),
                         .tokens = options.tokens,
                         .dtype = options.dtype};
  const std::int64_t pages = needs.storage(needs.layout(one)) - needs.states(1, false);
  return std::max(room - pages, options.max_context || options.tokens ? 0 : room / 6);
}

int usual_chunk(const Needs& needs, std::int64_t bytes) {
  const auto fitting = std::clamp<std::int64_t>(bytes / needs.token(), 256, most_chunk);
  return static_cast<int>(std::bit_floor<std::uint64_t>(fitting));
}

int usual_sequences(const Needs& needs, bool saves_states, std::int64_t bytes) {
  const std::int64_t row = needs.row();
  int sequences = 1024;
  while (sequences > 1 && sequences * row + needs.states(sequences, saves_states) > bytes) --sequences;
  return sequences;
}

/// The most that fit, and that the sequences can use.
int usual_tokens(const Needs& needs, CacheOptions options, int max_positions, std::int64_t room) {
  options.max_context = options.max_context.value_or(max_positions);
  const CacheLayout most = needs.layout(options);
  room -= most.rows * needs.row() + options.chunk * needs.token();
  int fitting = 0;
  for (int too_many = most.tokens / page_tokens + 1; too_many - fitting > 1;) {
    const int pages = std::midpoint(fitting, too_many);
    options.tokens = pages * page_tokens;
    (needs.storage(needs.layout(options)) <= room ? fitting : too_many) = pages;
  }
  return fitting * page_tokens;
}

/// The pool in host memory has the same mix of pages and states as the cache.
double host_share(const Needs& needs, const CacheOptions& cache, const SchedulerOptions& options) {
  const std::int64_t bytes = options.host_cache_bytes;
  if (bytes == 0) return 0;
  if (!options.reuse_prefixes) fail("host_cache_bytes: it keeps prefixes, and reuse_prefixes is off");
  const CacheLayout layout = needs.layout(cache);
  int fewest = layout.recurrent ? layout.sequences : INT32_MAX;
  for (const CacheLayout::Group& group : layout.groups) fewest = std::min(fewest, group.pages);
  const std::int64_t all = needs.storage(layout);
  if (bytes <= all / fewest || bytes > host_memory_bytes())
    fail("host_cache_bytes: expected more than one page's {}, and at most this machine's {}; got {}",
         format_bytes(all / fewest), format_bytes(host_memory_bytes()), bytes);
  return static_cast<double>(bytes) / static_cast<double>(all);
}

void require_fit_to_draft(const ModelConfig& config, const detail::ModelState& draft, bool on_gpu) {
  constexpr int most_padding = 1024;
  if (std::abs(config.vocabulary - draft.config.vocabulary) > most_padding)
    fail("draft_model: it must have the model's tokenizer, but their vocabularies have {} and {} tokens",
         draft.config.vocabulary, config.vocabulary);
  if (draft.on_gpu.has_value() != on_gpu)
    fail("draft_model: it must run where the model does, on the {}", on_gpu ? "GPU" : "CPU");
  if (draft.config.ranks) fail("draft_model: each rank needs all of it, and this one is split");
}

}  // namespace

void Settings::choose_drafter(const ModelConfig& config, std::optional<int> drafts,
                              const std::optional<std::string>& format, bool on_gpu) {
  const auto type = drafter_type(format, config);
  const auto describe = [&](const DrafterSource& source) {
    if (config.ranks) fail("a trained drafter cannot serve a model that is split among ranks");
    trained = std::make_shared<DrafterCheckpoint>(source, config, on_gpu ? type : std::nullopt);
  };
  if (draft_model && state_of(*draft_model).drafter) {
    blaming("draft_model", [&] { describe(*state_of(*draft_model).drafter); });
  } else if (draft_model) {
    require_fit_to_draft(config, state_of(*draft_model), on_gpu);
    extras.draft_config = &state_of(*draft_model).config;
  } else if (drafts > 0 && config.mtp_files && !config.ranks) {
    try {
      describe({config.mtp_files, config.scheme});
    } catch (const InvalidArgument& error) {
      log::warn("prompt lookup takes the place of the MTP head: {}", error.what());
    }
  }
  const int most =
      std::min<int>(trained ? trained->config.most_drafts() : INT32_MAX, device::max_drawn_tokens - 1);
  extras.drafts = drafts.value_or(!draft_model                           ? 0
                                  : trained && trained->config.block > 0 ? std::min(most, 7)
                                                                         : 4);
  ops::require_range("drafts", extras.drafts, draft_model ? 1 : 0, most,
                     draft_model ? "with a draft model" : "");
  if (!trained) return;
  extras.draft_config = &trained->config.draft;
  extras.taps = trained->config.taps;
}

void Settings::take(const ModelConfig& config, const auto& options, bool on_gpu) {
  cache = {.max_context = options.max_context,
           .dtype = options.dtype,
           .engine = options.engine,
           .max_blocks = options.max_blocks.value_or(INT32_MAX)};
  ops::require_range("max_blocks", *cache.max_blocks, 1, INT32_MAX);
  extras.batch_invariant = options.batch_invariant;
  rules.always_draft = options.always_draft;
  draft_model = options.draft_model;
  choose_drafter(config, options.drafts, options.draft_format, on_gpu);
  if (options.engine) require_possible(*options.engine, on_gpu);
  if (!options.batch_invariant) return;
  if (options.engine == DecoderEngine::megakernel) fail("{}", invariance_needs_composed);
  ops::require_range("chunk", std::optional{options.chunk}.value_or(INT32_MAX), device::recurrent_chunk,
                     INT32_MAX, "with batch_invariant");
  if (on_gpu) cache.engine = DecoderEngine::composed;
}

Settings Settings::of_decoder(const ModelConfig& config, const DecoderOptions& options, bool on_gpu) {
  using enum DecoderEngine;
  Settings settings;
  settings.take(config, options, on_gpu);
  settings.rules.sequences = 1;
  CacheOptions& cache = settings.cache;
  cache.sequences = 1;
  cache.chunk = options.chunk - (options.batch_invariant ? options.chunk % device::recurrent_chunk : 0);
  cache.engine = cache.engine.value_or(!on_gpu ? reference : config.ranks ? composed : megakernel);
  cache.max_context = CacheLayout{config, cache, settings.extras}.max_context;
  return settings;
}

Settings::Settings(const ModelConfig& config, const SchedulerOptions& options,
                   std::optional<std::int64_t> its_room)
    : room{its_room}, takes_prompts_{true} {
  take(config, options, room.has_value());
  if (const auto share = options.gpu_memory_utilization; share && !(*share > 0 && *share <= 1))
    fail("gpu_memory_utilization: expected more than 0 and at most 1, got {}", *share);
  cache.tokens = options.tokens;
  extras.reuses_prefixes = options.reuse_prefixes;
  extras.scoring_rows = 2 * device::recurrent_chunk;
  if (room && trained) *room -= std::min(*room, trained->bytes());
  const Needs needs{config, extras, options.always_draft};
  const std::int64_t spare = room ? spare_room(needs, options, config.max_positions, *room) : 0;
  const int usual = room ? usual_chunk(needs, spare / 3) : 128;
  cache.chunk = options.chunk.value_or(
      room ? std::max(usual, std::min(options.sequences.value_or(1), most_chunk)) : usual);

  // Each needs a page, and a token of every step.
  const int possible = std::min(needs.layout(cache).tokens / page_tokens, cache.chunk);
  const bool saves_states = options.reuse_prefixes && needs.states(1, false) > 0;
  const int fitting =
      room ? usual_sequences(needs, saves_states, std::min(*room / 12 * 5, spare / 4 * 3)) : 16;
  rules.sequences = options.sequences.value_or(std::min(fitting, options.tokens ? possible : cache.chunk));
  rules.reuse_prefixes = options.reuse_prefixes;
  ops::require_range("sequences", rules.sequences, 1, most_sequences);
  cache.sequences = slots_for(rules.sequences, saves_states);
  if (needs.drafting(rules.sequences) < rules.sequences) extras.drafting = needs.drafting(rules.sequences);

  const int tokens = options.tokens ? round_up(*options.tokens, page_tokens)
                     : room         ? usual_tokens(needs, cache, config.max_positions, *room)
                                    : std::max(options.max_context.value_or(0), 1 << 16);
  cache.tokens = tokens;
  cache.max_context =
      options.max_context.value_or(std::min(config.max_positions, std::max<int>(tokens, page_tokens)));
  if (*cache.max_context <= tokens) {
    extras.host_share = host_share(needs, cache, options);
    return;
  }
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
  const auto room = [&] {
    const auto free = static_cast<double>(state_of(gpu).free_bytes());
    const std::optional<double> share = options.gpu_memory_utilization;
    const double left =
        std::clamp(share.value_or(1), 0.0, 1.0) * static_cast<double>(gpu.device().memory_bytes) -
        static_cast<double>(model.on_gpu->bytes());
    // Graphs and kernels take some too.
    return std::min(static_cast<std::int64_t>(std::min((share ? 0.97 : 0.9) * free, std::fmax(left, 0))),
                    most_room);
  };
  if (!model.config.ranks) return {model.config, options, room()};
  // All have the least that any has, once all have loaded. Some may share a GPU.
  detail::RanksState& ranks = state_of(*model.config.ranks);
  const std::int64_t own = state_of(gpu).identity();
  const std::int64_t sharing = std::ranges::count(ranks.gather(own), own);
  return {model.config, options, std::ranges::min(ranks.gather(room() / sharing))};
}

std::vector<int> Settings::pass_sizes(const ModelConfig& config) const {
  std::vector<int> sizes;
  const int most =
      megakernel_width(std::min<int>(rules.sequences * (extras.drafts + 1), device::megakernel::max_tokens));
  for (const int width : megakernel_widths) {
    const bool wanted =
        cache.engine ? cache.engine == DecoderEngine::megakernel : megakernel_is_faster(config, width);
    if (wanted && (takes_prompts_ || width <= most)) sizes.push_back(width);
  }
  return sizes;
}

}  // namespace kjit::models
