#include "models/megakernel_plan.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "jit/embedded.hpp"
#include "kernels_src/megakernel/params.h"
#include "kernels_src/megakernel/shares.h"
#include "models/weights.hpp"
#include "ops/attention/decode_attention.hpp"
#include "ops/rotary/head_tiling.hpp"
#include "ops/rotary/rotary.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::models {
namespace {

namespace mega = device::megakernel;
using Attention = ops::Definition<DecodeAttentionSpec>;

/// The kernel names both mixers, so one that the model lacks gets the smallest shape.
ModelConfig with_both_mixers(ModelConfig model) {
  if (!model.has(Mixer::attention)) model.attention = {1, 1, 16, false, false, false, false, {1}, 1};
  if (!model.has(Mixer::delta)) model.delta = {1, 1, 16, 16, 2};
  return model;
}

void require_served(const ModelConfig& model, Arch arch, int blocks) {
  const AttentionShape& shape = model.attention;
  const int group = shape.query_heads / shape.kv_heads;
  const int most_in_group = 8 * std::min(256 / round_up(shape.head_dim, 16), 4);  // a warp has registers for
  if (arch != Arch::sm_90a) fail<Unavailable>("it needs sm_90a, and the target is {}", to_string(arch));
  if (group > most_in_group)
    fail<Unavailable>("it takes at most {} query heads of {} dims to a KV head, and the model has {}",
                      most_in_group, shape.head_dim, group);
  if (const int least = std::max(shape.kv_heads, ceil_div(model.hidden, mega::pass_rows)); blocks < least)
    fail<Unavailable>("it needs {} blocks for this model, and has {}", least, blocks);
}

/// No less than the kernel's `Shared` has beside its stages.
int scratch_bytes(const ModelConfig& model, const Attention::Plan& attention) {
  const int inputs =
      2 * std::max({model.hidden, model.intermediate, model.attention.outputs(), model.delta.outputs()});
  const int delta_inputs = mega::workers * (4 * model.delta.key_dim + 32);
  const ops::HeadShape head{DType::bf16, model.attention.head_dim};
  const int heads = (head.tiles(attention.heads_per_block, 1) + 2) * ops::warp_size * ops::chunk_bytes;
  const int records = mega::attention_warps * attention.heads_per_block * attention.record_floats * 4;
  const int layers = static_cast<int>(model.layers.size() * sizeof(mega::Layer));
  return mega::workers * mega::pass_rows * 4 + std::max(inputs + delta_inputs, heads + records) + layers +
         512;
}

void describe_attention(Config& config, const AttentionShape& shape, const Attention::Plan& layout) {
  const int rotary_dim = 2 * static_cast<int>(shape.frequencies.size());
  ops::Rotary{RopeSpec{.head_dim = shape.head_dim,
                       .rotary_dim = rotary_dim,
                       .pairing_dim = rotary_dim,
                       .frequencies = shape.frequencies,
                       .scale = shape.rotary_scale}}
      .configure(config);
  config.set("Cached", DType::bf16)
      .set("kv_heads", shape.kv_heads)
      .set("heads_per_block", layout.heads_per_block)
      .set("gated_attention", shape.gated)
      .set("head_norms", shape.head_norms)
      .set("attention_scale", static_cast<float>(*layout.spec.scale))
      .set("soft_cap", 0.0F)
      .set("padded_dim", layout.padded_dim)
      .set("row_pitch", layout.row_pitch)
      .set("record_floats", layout.record_floats);
}

void describe_delta(Config& config, const DeltaShape& shape) {
  config.set("key_heads", shape.key_heads)
      .set("value_heads", shape.value_heads)
      .set("key_dim", shape.key_dim)
      .set("value_dim", shape.value_dim)
      .set("conv_width", shape.conv_width)
      .set("query_scale", static_cast<float>(1 / std::sqrt(shape.key_dim)));
}

void describe_model(Config& config, const ModelConfig& model) {
  config.set("Element", DType::bf16)
      .set("layers", static_cast<int>(model.layers.size()))
      .set("has_attention", model.has(Mixer::attention))
      .set("has_delta", model.has(Mixer::delta))
      .set("has_biases", model.mlp_bias || model.attention.input_bias)
      .set("vocabulary", model.vocabulary)
      .set("hidden", model.hidden)
      .set("intermediate", model.intermediate)
      .set("epsilon", static_cast<float>(model.epsilon))
      .set("one_plus", model.norm == NormWeight::one_plus);
}

}  // namespace

MegakernelPlan::MegakernelPlan(const ModelConfig& config, Arch arch, int grid) : blocks{grid} {
  const ModelConfig model = with_both_mixers(config);
  const AttentionShape& shape = model.attention;
  require_served(model, arch, blocks);
  const auto attention =
      Attention::plan({DType::bf16, shape.query_heads, shape.kv_heads, shape.head_dim}, arch);

  const int scratch = scratch_bytes(model, attention);
  stages = (ops::shared_bytes_for_each(1, arch) - scratch) / mega::stage_bytes;
  if (stages < mega::least_stages)
    fail<Unavailable>(
        "the model's vectors and list of layers take {} bytes of shared memory, which leaves too little for "
        "weights",
        scratch);
  shared_bytes = stages * mega::stage_bytes + scratch;

  packets = {.hidden = model.hidden / 2,
             .projected = std::max(shape.inputs(), padded_rows(model.delta.inputs())) / 2,
             .partials = blocks * attention.heads_per_block * mega::record_packets(shape.head_dim),
             .mixed = std::max(shape.outputs(), model.delta.outputs()) / 2,
             .inner = model.intermediate / 2,
             .ballots = 4 * (blocks + 1)};

  Config values;
  describe_model(values, model);
  describe_attention(values, shape, attention);
  describe_delta(values, model.delta);
  values.set("blocks", blocks).set("stages", stages).set("shared_bytes", shared_bytes);
  program = jit::embedded_program("kjit/megakernel/decode.cuh", std::move(values));
  label = fmt::format("the megakernel of {} blocks for a model of {} layers of {}", blocks,
                      model.layers.size(), model.hidden);
}

Module MegakernelPlan::compile(const Compiler& compiler) const {
  return state_of(compiler).compile(program, label);
}

}  // namespace kjit::models
