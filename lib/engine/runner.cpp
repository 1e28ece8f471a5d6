#include "engine/runner.hpp"

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "engine/composed/engine.hpp"
#include "model/tensor_parallel/ranks_state.hpp"
#include "ops/spec_checks.hpp"

constexpr std::array<std::string_view, 3> engine_names{"composed", "megakernel", "reference"};

std::string_view kjit::to_string(DecoderEngine engine) noexcept {
  const auto index = static_cast<std::size_t>(engine);
  return index < engine_names.size() ? engine_names[index] : "unknown";
}

namespace kjit::models {

using enum DecoderEngine;

DecoderEngine parse_engine(std::string_view name) {
  const auto* found = std::ranges::find(engine_names, lowercase(trim(name)));
  if (found == engine_names.end()) fail("engine: expected composed or megakernel, got {}", quote(name));
  return static_cast<DecoderEngine>(found - engine_names.begin());
}

void require_possible(DecoderEngine engine, bool on_gpu) {
  if (on_gpu ? engine == composed || engine == megakernel : engine == reference) return;
  fail("engine: a model on the {}, got {}",
       on_gpu ? "GPU has composed and megakernel" : "CPU has reference alone", to_string(engine));
}

Runner::Runner(std::shared_ptr<const detail::ModelState> its_model, const CacheLayout& layout,
               int its_max_blocks, const Links& links)
    : model{std::move(its_model)},
      config{links.config != nullptr ? *links.config : model->config},
      max_blocks{its_max_blocks} {
  ops::require_range("max_blocks", max_blocks, 1, INT32_MAX);
  const Runner* source = links.source;
  const Runner* owner = links.owner;
  if (model->on_gpu) {
    const Stream stream = source != nullptr ? source->gpu->arena.stream : Stream{model->on_gpu->context()};
    buffers = std::make_shared<DeviceBuffers>(config, *model->on_gpu, layout, stream,
                                              owner != nullptr ? owner->gpu : nullptr);
    gpu = static_cast<DeviceBuffers*>(buffers.get());
    latest_engine = composed;
    // The tests have run on Hopper alone. A drafter's guesses are verified in any case.
    trusts_megakernel = model->on_gpu->compiler.arch() == Arch::sm_90a || source != nullptr;
  } else {
    std::tie(buffers, usual_) =
        reference_engine(config, model->on_cpu, layout, owner != nullptr ? owner->buffers.get() : nullptr);
  }
  if (source != nullptr) {
    buffers->drawn = source->buffers->drawn;
    buffers->tapped = source->buffers->hidden_states;
  }
  if (gpu != nullptr) usual_ = std::make_shared<ComposedEngine>(*gpu);
}

void Runner::run(const Pass& pass, std::optional<DecoderEngine> choice) {
  const std::optional<Ranks>& ranks = config.ranks;
  try {
    if (ranks && pass.has_drawn_ids())
      state_of(*ranks).copy_first(buffers->drawn, gpu != nullptr ? &gpu->arena.stream : nullptr);
    buffers->prepare(pass);
    if (!pass.pieces.empty()) engine_for(pass, choice).run(pass);
  } catch (...) {
    if (ranks) state_of(*ranks).abandon();
    throw;
  }
}

Engine& Runner::engine_for(const Pass& pass, std::optional<DecoderEngine> choice) {
  if (gpu == nullptr) return *usual_;
  const int size = megakernel_size(config, pass);
  const bool fits = pass.first && pass.last && size <= device::megakernel::max_tokens;
  // The megakernel would read shared keys for each sequence.
  const bool wanted = fits && (choice ? choice == DecoderEngine::megakernel
                                      : pass.shared.empty() && megakernel_is_faster(config, size));
  latest_engine = wanted && megakernel_serves(size, pass.reach) ? DecoderEngine::megakernel : composed;
  if (latest_engine == composed) return *usual_;
  require_sound();
  return *megakernel;
}

bool Runner::megakernel_serves(int tokens, Reach reach) {
  if (!megakernel) megakernel = std::make_unique<MegakernelEngine>(*gpu, max_blocks);
  std::optional<std::string> refusal = megakernel->refusal(tokens, reach);
  if (!refusal && !trusts_megakernel) refusal = model->checks->doubt(*this, tokens);
  if (refusal && refusals_.insert(*refusal).second)
    log::warn("the composed engine takes the megakernel's place: {}", *refusal);
  return !refusal;
}

bool Runner::prepare_megakernel(const std::vector<int>& sizes) {
  MegakernelEngine::compile_ahead(gpu->weights.compiler, config, gpu->layout, max_blocks, sizes).wait();
  bool serves_all = true;
  for (const int tokens : sizes) {
    for (const Reach reach : config.reaches(gpu->layout.max_context))
      serves_all &= megakernel_serves(tokens, reach);
  }
  return serves_all;
}

void Runner::require_sound() const {
  if (config.ranks) state_of(*config.ranks).require_sound();
  if (megakernel && !megakernel->is_sound())
    fail<Error>("a block of the megakernel waited too long for another, so the context is lost: {}", remedy);
}

std::vector<float> Runner::to_host(const ConstTensorView& logits) const {
  const std::int64_t width = logits.shape[1];
  const std::int64_t pitch = logits.strides[0];
  std::vector<float> values(logits.shape[0] * pitch);
  if (gpu != nullptr) {
    gpu->arena.stream.copy(values.data(), logits.data, values.size() * sizeof(float));
    gpu->arena.stream.synchronize();
    require_sound();
  } else {
    std::copy_n(static_cast<const float*>(logits.data), values.size(), values.begin());
  }
  for (std::int64_t row = 1; pitch != width && row < logits.shape[0]; ++row)
    std::copy(&values[row * pitch], &values[row * pitch] + width, &values[row * width]);
  values.resize(logits.shape.elements());
  return values;
}

}  // namespace kjit::models
