#include <fmt/format.h>

#include "core/fail.hpp"
#include "engine/model_state.hpp"
#include "model/tensor_parallel/ranks_state.hpp"

namespace kjit {

using models::cache_state;

namespace {

std::string text_of(std::span<const Feed> batch) {
  std::string text;
  for (const Feed& feed : batch) text += fmt::format("{};{} ", fmt::join(feed.tokens, ","), feed.logits);
  return text;
}

}  // namespace

detail::CacheState::CacheState(const Model& model, const CacheOptions& options,
                               const models::CacheExtras& extras)
    : config{models::config_of(model)},
      layout{config, options, extras},
      runner{Access::state(model), layout, options.max_blocks.value_or(INT32_MAX)},
      usual_engine{options.engine} {
  if (usual_engine) models::require_possible(*usual_engine, runner.gpu != nullptr);
  if (!config.ranks) return;
  if (extras.batch_invariant && config.ranks->count() > 2)
    fail("batch_invariant: it holds for up to 2 ranks, since more may add in another order for each batch");
  state_of(*config.ranks)
      .require_same({{"the cache's options",
                      fmt::format("{} {} {} {} {} {} {} {}", layout.sequences, layout.max_context,
                                  layout.tokens, to_string(layout.dtype), layout.chunk,
                                  layout.batch_invariant, layout.drafts, layout.groups.size())}});
}

ConstTensorView detail::CacheState::forward(std::span<const Feed> batch, std::optional<DecoderEngine> choice,
                                            const std::function<void(const models::Pass&)>& after_each) {
  if (config.ranks) state_of(*config.ranks).require_same({{"the batch", text_of(batch)}});
  const ConstTensorView rows = runner.buffers->begin_batch(blocks.check(batch));
  logits = {};
  blocks.feed(batch, [&](const models::Pass& pass) {
    runner.run(pass, choice);
    if (after_each) after_each(pass);
  });
  return logits = rows;
}

const ConstTensorView& detail::CacheState::require_logits(bool whole) const {
  if (!logits) fail("there are no logits: no batch has run, or the latest was interrupted");
  if (whole && runner.gpu != nullptr) runner.gpu->complete_logits();
  return logits;
}

detail::CacheState& models::cache_state(const Cache& cache) {
  if (!detail::Access::state(cache)) fail("this cache has been moved from");
  return state_of(cache);
}

Cache::Cache(const Model& model, const CacheOptions& options)
    : state_{std::make_unique<detail::CacheState>(model, options)} {}
Cache::Cache(Cache&& other) noexcept = default;
Cache& Cache::operator=(Cache&& other) noexcept = default;
Cache::~Cache() = default;

SequenceId Cache::add() { return cache_state(*this).blocks.add(); }

SequenceId Cache::fork(SequenceId sequence) {
  detail::CacheState& self = cache_state(*this);
  const SequenceId copy = self.blocks.fork(sequence);
  self.runner.buffers->prepare({.slot_copies = {{self.blocks.slot(sequence), self.blocks.slot(copy)}}});
  return copy;
}

void Cache::truncate(SequenceId sequence, int length) {
  cache_state(*this).blocks.truncate(sequence, length);
}
void Cache::remove(SequenceId sequence) { cache_state(*this).blocks.remove(sequence); }
int Cache::length(SequenceId sequence) const { return cache_state(*this).blocks.length(sequence); }
int Cache::free_tokens() const { return cache_state(*this).blocks.free_tokens(); }
std::vector<float> Cache::logits() const { return cache_state(*this).host_logits(); }
DecoderEngine Cache::engine() const { return cache_state(*this).runner.latest_engine; }

const Stream& Cache::stream() const {
  if (cache_state(*this).runner.gpu == nullptr) fail("the reference runs on the CPU, and has no stream");
  return state_->runner.gpu->arena.stream;
}

}  // namespace kjit
