#include "quant/block.hpp"

#include <algorithm>

#include "core/interrupt.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::quant {
namespace {

/// A term of the hidden state is added by the next norm of that, for which the block's first one stands in.
models::ModelConfig config_of(const models::ModelConfig& whole, std::span<const models::Step> steps,
                              std::span<const models::Step> lender) {
  models::ModelConfig config{whole.vocabulary,    whole.hidden,
                             whole.max_positions, whole.near_positions,
                             whole.lookup,        {{steps.begin(), steps.end()}},
                             whole.head};
  if (!steps.empty() && steps[0].as<models::Norm>() != nullptr)
    config.head.norm = *steps[0].as<models::Norm>();
  if (lender.empty()) return config;
  for (models::Step& step : config.layers[0]) {
    if (auto* attention = std::get_if<models::Attention>(&step.op)) attention->lender = 0;
  }
  config.layers.emplace(config.layers.begin(), lender.begin(), lender.end());
  return config;
}

std::vector<models::Weight> weights_of(const models::ModelConfig& config,
                                       const std::vector<models::Weight>& more) {
  std::vector<models::Weight> weights = more;
  const bool looks_up = !config.ops_of<models::TokenGate>().empty();
  for (const models::Weight& weight : config.weights()) {
    const bool is_table = weight == config.lookup.table;
    if ((is_table ? looks_up : weight != config.head.weight) && std::ranges::count(weights, weight) == 0)
      weights.push_back(weight);
  }
  return weights;
}

CacheOptions room_for(const Samples& samples) {
  return {.sequences = Samples::batch_sequences,
          .max_context = samples.longest,
          .tokens = Samples::batch_tokens + Samples::batch_sequences * models::page_tokens,
          .chunk = Samples::batch_tokens};
}

}  // namespace

Block::Block(const Compiler& compiler, const Stream& stream, const models::Checkpoint& checkpoint,
             const Samples& samples, std::span<const models::Step> steps,
             const std::vector<models::Weight>& more_weights, std::span<const models::Step> lender)
    : config{config_of(checkpoint.config(), steps, lender)},
      layout{config, room_for(samples)},
      plan{config, compiler.arch(), layout.dtype, layout.max_context},
      weights{compiler, weights_of(config, more_weights)},
      arena{context_of(compiler, "quantize"), stream} {
  arena.allocate("a block's scratch");
  plan.compile(compiler);
  chain.allocate_workspace(arena, inputs);
  weights.read(checkpoint, {});
}

void Block::begin(const Samples::Batch& batch, const TensorView& hidden, const std::function<void()>& use) {
  check_interrupt();
  std::vector<Feed> feeds;
  feeds.reserve(batch.sequences.size());
  for (const std::span<const int> tokens : batch.sequences) feeds.push_back({blocks_.add(), tokens, 0});
  blocks_.feed(feeds, [&](const models::Pass& pass) {
    const models::DeviceBatch on_device = inputs.view(inputs.shape_of(pass));
    storage.prepare(pass);
    inputs.upload(pass, on_device.shape);
    if (first_own() != nullptr) {
      chain.begin(on_device, lender_hidden.slice(0, batch.first, batch.first + batch.tokens));
      chain.run_until(first_own());
    }
    chain.begin(on_device, hidden, first_own());
    use();
  });
  for (const Feed& feed : feeds) blocks_.remove(feed.sequence);
}

TensorView Block::normalized(const Samples::Batch& batch, const TensorView& hidden,
                             const models::Step* reader) {
  const models::DeviceBatch tokens_alone{{batch.tokens}};
  chain.begin(tokens_alone, hidden, first_own());
  return chain.run_until(reader);
}

void Block::advance(const Samples::Batch& batch, const TensorView& hidden) {
  begin(batch, hidden, [&] { chain.finish(); });
}

}  // namespace kjit::quant
