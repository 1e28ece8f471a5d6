#include <fmt/format.h>

#include <algorithm>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "models/model_state.hpp"
#include "models/ranks/ranks_state.hpp"
#include "ops/spec_checks.hpp"

namespace kjit {

using models::cache_state;

namespace {

std::string text_of(std::span<const Feed> batch) {
  std::string text;
  for (const Feed& feed : batch) text += fmt::format("{};{} ", fmt::join(feed.tokens, ","), feed.logits);
  return text;
}

}  // namespace

void models::require_possible(DecoderEngine engine, bool on_gpu) {
  if (on_gpu ? engine == DecoderEngine::composed || engine == DecoderEngine::megakernel
             : engine == DecoderEngine::reference)
    return;
  fail("engine: a model on the {}, got {}",
       on_gpu ? "GPU has composed and megakernel" : "CPU has reference alone", to_string(engine));
}

detail::CacheState::CacheState(std::shared_ptr<const ModelState> its_model, const CacheOptions& options,
                               const models::CacheExtras& extras)
    : model{std::move(its_model)},
      layout{model->config, options, extras},
      usual_engine{options.engine},
      max_blocks{options.max_blocks.value_or(INT32_MAX)} {
  ops::require_range("max_blocks", max_blocks, 1, INT32_MAX);
  if (usual_engine) models::require_possible(*usual_engine, model->on_gpu.has_value());
  if (const std::optional<Ranks>& ranks = model->config.ranks) {
    if (extras.batch_invariant && ranks->count() > 2)
      fail("batch_invariant: it holds for up to 2 ranks, since more may add in another order for each batch");
    state_of(*ranks).require_same(
        {{"the cache's options",
          fmt::format("{} {} {} {} {} {}", layout.sequences, layout.max_context, layout.tokens,
                      to_string(layout.dtype), layout.chunk, layout.batch_invariant)}});
  }
  if (model->on_gpu) {
    auto composed = std::make_unique<models::ComposedEngine>(model->config, *model->on_gpu, layout);
    gpu = composed.get();
    engine = std::move(composed);
    latest_engine = DecoderEngine::composed;
  } else {
    engine = models::reference_engine(model->config, model->on_cpu, layout);
  }
}

ConstTensorView detail::CacheState::forward(std::span<const Feed> batch,
                                            std::optional<DecoderEngine> choice) {
  if (model->config.ranks) state_of(*model->config.ranks).require_same({{"the batch", text_of(batch)}});
  const ConstTensorView rows = engine->begin_batch(ledger.check(batch));
  logits = {};
  ledger.feed(batch, [&](const models::Pass& pass) { run(pass, choice); });
  return logits = rows;
}

void detail::CacheState::run(const models::Pass& pass, std::optional<DecoderEngine> choice) {
  try {
    gpu != nullptr ? run_on_gpu(pass, choice) : engine->run(pass);
  } catch (...) {
    if (model->config.ranks) state_of(*model->config.ranks).abandon();
    throw;
  }
}

void detail::CacheState::run_on_gpu(const models::Pass& pass, std::optional<DecoderEngine> choice) {
  const bool fits = pass.first && pass.last && pass.tokens <= device::megakernel::max_tokens;
  const bool wanted = fits && (choice ? choice == DecoderEngine::megakernel
                                      : models::megakernel_is_faster(model->config, pass.tokens));
  if (wanted && megakernel_serves(pass.tokens, pass.reach)) {
    require_sound();
    megakernel->run(pass);
    latest_engine = DecoderEngine::megakernel;
  } else {
    engine->run(pass);
    latest_engine = DecoderEngine::composed;
  }
}

bool detail::CacheState::megakernel_serves(int tokens, models::Reach reach) {
  if (!megakernel) megakernel = std::make_unique<models::MegakernelEngine>(*gpu, max_blocks);
  const std::optional<std::string>& refusal = megakernel->refusal(tokens, reach);
  if (refusal && refusals.insert(*refusal).second)
    log::warn("the composed engine takes the megakernel's place: {}", *refusal);
  return !refusal;
}

bool detail::CacheState::prepare_megakernel(const std::vector<int>& sizes) {
  models::MegakernelEngine::compile_ahead(gpu->weights.compiler, model->config, layout, max_blocks, sizes)
      .wait();
  bool serves_all = true;
  for (const int tokens : sizes) {
    for (const models::Reach reach : model->config.reaches(layout.max_context))
      serves_all &= megakernel_serves(tokens, reach);
  }
  return serves_all;
}

void detail::CacheState::require_sound() const {
  if (model->config.ranks) state_of(*model->config.ranks).require_sound();
  if (megakernel && !megakernel->is_sound())
    fail<Error>("a block of the megakernel waited too long for another, so the context is lost: {}", remedy);
}

std::vector<float> detail::CacheState::host_logits() const {
  if (!logits) fail("there are no logits: no batch has run, or the latest was interrupted");
  const std::int64_t width = logits.shape[1];
  const std::int64_t pitch = logits.strides[0];
  std::vector<float> values(logits.shape[0] * pitch);
  if (gpu != nullptr) {
    gpu->stream().copy(values.data(), logits.data, values.size() * sizeof(float));
    gpu->stream().synchronize();
    require_sound();
  } else {
    std::copy_n(static_cast<const float*>(logits.data), values.size(), values.begin());
  }
  for (std::int64_t row = 1; pitch != width && row < logits.shape[0]; ++row)
    std::copy(&values[row * pitch], &values[row * pitch] + width, &values[row * width]);
  values.resize(logits.shape.elements());
  return values;
}

detail::CacheState& models::cache_state(const Cache& cache) {
  if (!detail::Access::state(cache)) fail("this cache has been moved from");
  return state_of(cache);
}

Cache::Cache(const Model& model, const CacheOptions& options)
    : state_{std::make_unique<detail::CacheState>(detail::Access::state(model), options)} {}
Cache::Cache(Cache&& other) noexcept = default;
Cache& Cache::operator=(Cache&& other) noexcept = default;
Cache::~Cache() = default;

SequenceId Cache::add() { return cache_state(*this).ledger.add(); }

SequenceId Cache::fork(SequenceId sequence) {
  detail::CacheState& self = cache_state(*this);
  const SequenceId copy = self.ledger.fork(sequence);
  self.engine->copy_slot(self.ledger.slot(sequence), self.ledger.slot(copy));
  return copy;
}

void Cache::truncate(SequenceId sequence, int length) {
  cache_state(*this).ledger.truncate(sequence, length);
}
void Cache::remove(SequenceId sequence) { cache_state(*this).ledger.remove(sequence); }
int Cache::length(SequenceId sequence) const { return cache_state(*this).ledger.length(sequence); }
int Cache::free_tokens() const { return cache_state(*this).ledger.free_tokens(); }
std::vector<float> Cache::logits() const { return cache_state(*this).host_logits(); }
DecoderEngine Cache::engine() const { return cache_state(*this).latest_engine; }

const Stream& Cache::stream() const {
  if (cache_state(*this).gpu == nullptr) fail("the reference runs on the CPU, and has no stream");
  return state_->gpu->stream();
}

}  // namespace kjit
