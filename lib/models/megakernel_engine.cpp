#include "models/megakernel_engine.hpp"

#include <algorithm>
#include <atomic>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/math.hpp"
#include "models/timeline.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::models {
namespace {

namespace mega = device::megakernel;

constexpr int drawn_token = -1;

mega::Layer layer_of(Mixer mixer, const LayerWeights<TensorView>& weights,
                     const DeviceModel::Memory& memory) {
  const auto matrix = [](const Projection<TensorView>& of) {
    return mega::Matrix{of.weight.data, of.bias.data};
  };
  const auto floats = [](const TensorView& view) { return static_cast<float*>(view.data); };
  mega::Layer layer{weights.mixer_norm.data, matrix(weights.mixer_in), matrix(weights.mixer_out),
                    weights.mlp_norm.data,   matrix(weights.mlp_in),   matrix(weights.mlp_out)};
  layer.attends = mixer == Mixer::attention;
  if (layer.attends) {
    layer.attention = {weights.query_norm.data, weights.key_norm.data, memory.keys.data, memory.values.data};
  } else {
    layer.delta = {weights.taps.data,           floats(weights.a_log), floats(weights.dt_bias),
                   floats(weights.output_norm), memory.recent.data,    floats(memory.state)};
  }
  return layer;
}

const mega::Layer* upload_layers(DeviceModel& model) {
  std::vector<mega::Layer> layers(model.memories.size());
  for (std::size_t i = 0; i < layers.size(); ++i)
    layers[i] = layer_of(model.config.layers[i], model.weights.layers[i], model.memories[i]);
  const std::size_t bytes = std::span{layers}.size_bytes();
  void* table = model.allocate(DType::u8, {bytes}).data;
  model.stream.copy(table, layers.data(), bytes);
  return static_cast<const mega::Layer*>(table);
}

MegakernelPlan plan_for(const Compiler& compiler, const ModelConfig& config, int max_blocks) {
  return {config, compiler.arch(),
          std::min(max_blocks, context_of(compiler, "a decoder").device().multiprocessors)};
}

}  // namespace

std::future<void> MegakernelEngine::compile_ahead(const Compiler& compiler, const ModelConfig& config,
                                                  int max_blocks) {
  return std::async(std::launch::async, [=] { plan_for(compiler, config, max_blocks).compile(compiler); });
}

MegakernelEngine::MegakernelEngine(const Compiler& compiler, DeviceEngine& host, int max_blocks)
    : host_{host},
      plan_{plan_for(compiler, model_.config, max_blocks)},
      kernel_{plan_.compile(compiler).kernel("decode_steps")} {
  fixed_ = {.layers = upload_layers(model_),
            .embedding = model_.weights.embedding.data,
            .norm = model_.weights.norm.data,
            .head = model_.weights.head.data,
            .logits = static_cast<float*>(model_.logits.data),
            .counters = static_cast<int*>(model_.counters.data),
            .context = model_.max_context,
            .gave_up = static_cast<int*>(model_.gave_up.data),
            .spoilt = model_.spoilt.data(),
            .mailbox = mailbox_.data(),
            .drawn = static_cast<const int*>(model_.token.data)};
  std::ranges::fill(fixed_.end_tokens, -1);
  allocate_channels();
  restart_phases();
}

MegakernelEngine::~MegakernelEngine() {
  try {
    model_.stream.synchronize();  // a launch may still use the mailbox
  } catch (const std::exception& error) {
    log::debug("the megakernel's last launch failed: {}", error.what());
  }
}

void MegakernelEngine::allocate_channels() {
  const MegakernelPlan::Packets& sizes = plan_.packets;
  mega::Channels& channels = fixed_.channels;
  const std::array all{
      std::pair{&channels.hidden, sizes.hidden},     std::pair{&channels.projected, sizes.projected},
      std::pair{&channels.partials, sizes.partials}, std::pair{&channels.mixed, sizes.mixed},
      std::pair{&channels.inner, sizes.inner},       std::pair{&channels.ballots, sizes.ballots}};
  constexpr int cache_line = 128 / sizeof(mega::Packet);
  int total = 0;
  for (const auto& [channel, size] : all) total += round_up(size, cache_line);
  channels_ = model_.allocate(DType::i64, {total});
  auto* next = static_cast<mega::Packet*>(channels_.data);
  for (const auto& [channel, size] : all) *channel = std::exchange(next, next + round_up(size, cache_line));
}

void MegakernelEngine::restart_phases() {
  model_.stream.fill(channels_.data, std::byte{0}, channels_.shape.elements() * sizeof(mega::Packet));
  model_.stream.synchronize();
  mailbox_[0] = {};
  last_phase_ = 1;
}

MegakernelEngine::Params MegakernelEngine::next_launch(int token, int position, int steps) {
  model_.require_sound();
  const std::uint32_t phases = steps * mega::max_phases(static_cast<int>(model_.memories.size()));
  if (phases > UINT32_MAX - last_phase_) restart_phases();
  Params params = fixed_;
  params.token = token;
  params.position = position;
  params.steps = steps;
  params.last_phase = std::exchange(last_phase_, last_phase_ + phases);
  return params;
}

void MegakernelEngine::launch(const Params& params) const {
  kernel_.launch(model_.stream,
                 {.grid = plan_.blocks,
                  .block = mega::block_threads,
                  .shared_bytes = static_cast<std::size_t>(plan_.shared_bytes),
                  .cooperative = true},
                 params);
}

void MegakernelEngine::step(int token, int position) { launch(next_launch(token, position, 1)); }

void MegakernelEngine::draw_and_step(const Run& run, int position) {
  const bool greedy = run.draw.inverse_temperature == 0;
  Params params = next_launch(drawn_token, position, greedy ? std::min<int>(run.most, mega::max_steps) : 1);
  const auto known_ends =
      run.end_tokens.first(std::min<std::size_t>(run.end_tokens.size(), mega::max_end_tokens));
  std::ranges::copy(known_ends, params.end_tokens);
  const bool one_by_one = run.may_interrupt || known_ends.size() < run.end_tokens.size();

  // A recurrent state cannot be taken back, so no step may begin that `hear` could yet forbid.
  const auto allow = [&](int steps) {
    std::atomic_ref{params.mailbox->allowed_steps} =
        mega::packet(params.last_phase, one_by_one ? steps : params.steps);
  };
  allow(1);
  host_.draw(run.draw, position);
  launch(params);
  ended_.record(model_.stream);
  for (int step = 0; step < params.steps; ++step) {
    const std::optional<int> token = await_token(params, step);
    model_.require_sound();
    if (!token && step == 0) model_.fail_without_token();
    if (!token || !run.hear(*token)) return;
    allow(step + 2);
  }
}

std::optional<int> MegakernelEngine::await_token(const Params& params, int step) const {
  const std::atomic_ref place{params.mailbox->tokens[step]};
  for (bool ended = false;; ended = ended_.reached()) {
    if (const mega::Packet sent = place; mega::phase_of(sent) == params.last_phase)
      return mega::bits_of(sent);
    if (ended) return {};
  }
}

std::string MegakernelEngine::trace_step(int token, int position) {
  const Stream& stream = model_.stream;
  auto spans = model_.context.pool().allocate<mega::Span>(
      stream, {mega::max_phases(static_cast<int>(model_.memories.size())), plan_.blocks});
  stream.fill(spans.data(), std::byte{0}, spans.bytes());
  Params params = next_launch(token, position, 1);
  params.timeline = spans.data();
  launch(params);
  const std::vector<mega::Span> timeline = spans.to_host(stream);
  model_.require_sound();
  return chrome_trace(timeline, plan_.blocks);
}

}  // namespace kjit::models
