// Runs a model as a chain of ops. A step is that chain for one token, recorded once as a graph.

#include <algorithm>
#include <numeric>

#include "models/device_model.hpp"
#include "models/model_ops.hpp"
#include "ops/op_state.hpp"
#include "ops/tokens/embedding.hpp"
#include "runtime/compiler_state.hpp"
#include "runtime/kernel_chain.hpp"

namespace kjit::models {
namespace {

using Layer = LayerWeights<TensorView>;

/// The start of a scratch tensor, under another shape.
TensorView shaped(const TensorView& scratch, const Dims& shape) {
  return {scratch.data, scratch.dtype, scratch.device, shape};
}

class ComposedEngine final : public DeviceEngine {
 public:
  ComposedEngine(const Compiler& compiler, const Checkpoint& checkpoint, Capacity capacity)
      : ops_{compiler, checkpoint.config()},
        model_{context_of(compiler, "a decoder"), checkpoint, capacity.context} {
    allocate_scratch(capacity);
    step_ = detail::KernelChain::record(stream_, [&] {
      forward({model_.token, model_.counters.slice(0, 0, 1)}, true);
    });
    stream_.synchronize();
  }

  void reset() override { model_.reset(); }

  void prefill(std::span<const int> tokens, int position, bool last) override {
    const int length = position + static_cast<int>(tokens.size());
    stream_.copy(tokens_.data, tokens.data(), tokens.size_bytes());
    forward({shaped(tokens_, {tokens.size()}), all_positions_.slice(0, position, length), length}, last);
  }

  void step(int token, int /*position*/) override {
    stream_.copy(model_.token.data, &token, sizeof token);
    step_->launch(stream_);
  }

  DeviceModel& model() override { return model_; }

  void draw(const ops::Draw& how, int position) override {
    ops_.sample->execute(stream_, {.logits = model_.logits.slice(1, 0, config_.vocabulary),
                                   .tokens = model_.token,
                                   .temperature = how.temperature,
                                   .top_k = how.top_k,
                                   .top_p = how.top_p,
                                   .seed = how.seed,
                                   .start_position = position,
                                   .workspace = workspace_});
  }

  void draw_and_step(const Run& run, int position) override {
    draw(run.draw, position);
    stream_.copy(drawn_.data(), model_.token.data, sizeof(int));
    token_drawn_.record(stream_);
    step_->launch(stream_);
    token_drawn_.synchronize();
    model_.require_sound();
    if (drawn_[0] == ops::no_token) model_.fail_without_token();
    run.hear(drawn_[0]);
  }

  std::vector<float> logits() const override {
    std::vector<float> values(config_.vocabulary);
    stream_.copy(values.data(), model_.logits.data, values.size() * sizeof(float));
    stream_.synchronize();
    model_.require_sound();
    return values;
  }

 private:
  struct Batch {
    TensorView tokens;
    TensorView positions;
    std::optional<int> length{};  // of the context with these tokens; a step leaves it to the device
  };

  void allocate_scratch(Capacity capacity) {
    const AttentionShape& attention = config_.attention;
    const DeltaShape& delta = config_.delta;
    const auto rows_of = [&](int width) { return model_.allocate(DType::bf16, {capacity.chunk, width}); };
    hidden_ = rows_of(config_.hidden);
    normed_ = rows_of(config_.hidden);
    projected_ = rows_of(std::max({attention.inputs(), padded_rows(delta.inputs()), config_.intermediate}));
    prepared_ = rows_of(std::max(attention.outputs(), delta.channels()));
    mixed_ = rows_of(std::max(attention.outputs(), delta.outputs()));
    tokens_ = model_.allocate(DType::i32, {capacity.chunk});

    std::vector<int> positions(capacity.context);
    std::iota(positions.begin(), positions.end(), 0);
    all_positions_ = model_.allocate(DType::i32, {capacity.context});
    stream_.copy(all_positions_.data, positions.data(), positions.size() * sizeof(int));

    std::size_t bytes =
        ops_.sample->workspace_bytes({model_.logits.slice(1, 0, config_.vocabulary), model_.token});
    for (std::size_t i = 0; i < config_.layers.size(); ++i) {
      bytes = std::max(bytes, config_.layers[i] == Mixer::attention
                                  ? ops_.attend_one->workspace_bytes(attend_one_args(model_.memories[i]))
                                  : ops_.recur->workspace_bytes(recur_args(
                                        capacity.chunk, model_.weights.layers[i], model_.memories[i])));
    }
    workspace_ = model_.allocate(DType::u8, {bytes});
  }

  void forward(const Batch& batch, bool with_logits) const {
    const std::int64_t count = batch.tokens.shape[0];
    const TensorView hidden = hidden_.slice(0, 0, count);
    const TensorView normed = normed_.slice(0, 0, count);
    const TensorView inner = shaped(projected_, {count, config_.intermediate});
    ops_.embed->execute(stream_,
                        {batch.tokens, model_.weights.embedding.slice(0, 0, config_.vocabulary), hidden});
    for (std::size_t i = 0; i < config_.layers.size(); ++i) {
      const Layer& layer = model_.weights.layers[i];
      ops_.norm->execute(stream_, {hidden, layer.mixer_norm, normed});
      if (config_.layers[i] == Mixer::attention) {
        project(*ops_.attention_out, attend(normed, batch, layer, model_.memories[i]), layer.mixer_out,
                hidden);
      } else {
        project(*ops_.delta_out, recur(normed, layer, model_.memories[i]), layer.mixer_out, hidden);
      }
      ops_.norm->execute(stream_, {hidden, layer.mlp_norm, normed});
      project(*ops_.mlp_in, normed, layer.mlp_in, inner);
      project(*ops_.mlp_out, inner, layer.mlp_out, hidden);
    }
    if (with_logits) {
      const TensorView last = normed.slice(0, 0, 1);
      ops_.norm->execute(stream_, {hidden.slice(0, count - 1, count), model_.weights.norm, last});
      ops_.head->execute(stream_, {last, model_.weights.head, model_.logits});
    }
    state_of(*ops_.embed)
        .kernels[ops::Definition<EmbeddingSpec>::advance_kernel]
        .launch(stream_, {.block = model_.counters.shape[0], .dependent = true}, model_.counters.data,
                static_cast<int>(count));
  }

  /// Adds to y, if the op has a residual.
  void project(const Linear& op, const TensorView& x, const Projection<TensorView>& projection,
               const TensorView& y) const {
    op.execute(stream_, {x, projection.weight, y, projection.bias, op.spec().residual ? y : TensorView{}});
  }

  DecodeAttention::Args attend_one_args(const DeviceModel::Memory& memory) const {
    const Dims heads{1, config_.attention.query_heads, config_.attention.head_dim};
    return {.query = shaped(prepared_, heads),
            .key_cache = memory.keys,
            .value_cache = memory.values,
            .output = shaped(mixed_, heads),
            .lengths = model_.counters.slice(0, 1, 2),
            .workspace = workspace_};
  }

  TensorView attend(const TensorView& x, const Batch& batch, const Layer& layer,
                    const DeviceModel::Memory& memory) const {
    const AttentionShape& shape = config_.attention;
    const std::int64_t count = x.shape[0];
    const int first_value = shape.query_rows() + shape.key_rows();
    const TensorView inputs = shaped(projected_, {count, shape.inputs()});
    const TensorView heads = inputs.slice(1, 0, shape.query_rows())
                                 .reshape({count, shape.query_heads, shape.query_rows() / shape.query_heads});
    const TensorView query = shaped(prepared_, {count, shape.outputs()});
    const TensorView output = shaped(mixed_, query.shape);

    project(*ops_.attention_in, x, layer.mixer_in, inputs);
    ops_.rotate_and_cache->execute(stream_, {.query_weight = layer.query_norm,
                                             .key_weight = layer.key_norm,
                                             .query = query,
                                             .positions = batch.positions,
                                             .query_in = heads.slice(2, 0, shape.head_dim),
                                             .key_in = inputs.slice(1, shape.query_rows(), first_value),
                                             .value_in = inputs.slice(1, first_value, shape.inputs()),
                                             .key_cache = memory.keys,
                                             .value_cache = memory.values,
                                             .slots = batch.positions});
    if (batch.length) {
      const auto so_far = [&](const TensorView& cache) {
        return cache.slice(2, 0, *batch.length).reshape({shape.kv_heads, *batch.length, shape.head_dim});
      };
      ops_.attend_many->execute(stream_, {query, so_far(memory.keys), so_far(memory.values), output});
    } else {
      ops_.attend_one->execute(stream_, attend_one_args(memory));
    }
    if (shape.gated)
      ops_.attention_gate->execute(
          stream_, {.x = output, .gate = heads.slice(2, shape.head_dim, heads.shape[2]), .y = output});
    return output;
  }

  DeltaRule::Args recur_args(std::int64_t count, const Layer& layer,
                             const DeviceModel::Memory& memory) const {
    const DeltaShape& shape = config_.delta;
    const TensorView inputs = shaped(projected_, {count, padded_rows(shape.inputs())});
    const TensorView channels = shaped(prepared_, {count, shape.channels()});
    const int first_value = 2 * shape.key_rows();
    const int first_b = shape.first_a() + shape.value_heads;
    return {.query = channels.slice(1, 0, shape.key_rows()),
            .key = channels.slice(1, shape.key_rows(), first_value),
            .value = channels.slice(1, first_value, shape.channels()),
            .a = inputs.slice(1, shape.first_a(), first_b),
            .b = inputs.slice(1, first_b, shape.inputs()),
            .a_log = layer.a_log,
            .dt_bias = layer.dt_bias,
            .state = memory.state,
            .output = shaped(mixed_, {count, shape.outputs()}),
            .workspace = workspace_};
  }

  TensorView recur(const TensorView& x, const Layer& layer, const DeviceModel::Memory& memory) const {
    const DeltaShape& shape = config_.delta;
    const std::int64_t count = x.shape[0];
    const TensorView inputs = shaped(projected_, {count, padded_rows(shape.inputs())});
    const DeltaRule::Args args = recur_args(count, layer, memory);
    project(*ops_.delta_in, x, layer.mixer_in, inputs);
    ops_.convolve->execute(stream_, {inputs.slice(1, 0, shape.channels()), layer.taps, memory.recent,
                                     shaped(prepared_, {count, shape.channels()})});
    ops_.recur->execute(stream_, args);
    ops_.delta_gate->execute(stream_, {args.output, inputs.slice(1, shape.channels(), shape.first_a()),
                                       layer.output_norm, args.output});
    return args.output;
  }

  ModelOps ops_;
  DeviceModel model_;
  const ModelConfig& config_ = model_.config;
  const Stream& stream_ = model_.stream;

  // Scratch, for a chunk.
  TensorView tokens_;
  TensorView hidden_;
  TensorView normed_;
  TensorView projected_;
  TensorView prepared_;  // rotated queries, or convolved channels
  TensorView mixed_;
  TensorView workspace_;

  TensorView all_positions_;
  PinnedBuffer<int> drawn_{model_.context, 1};
  Event token_drawn_{model_.context};
  std::optional<Graph> step_;
};

}  // namespace

std::unique_ptr<DeviceEngine> composed_engine(const Compiler& compiler, const Checkpoint& checkpoint,
                                              Capacity capacity) {
  return std::make_unique<ComposedEngine>(compiler, checkpoint, capacity);
}

}  // namespace kjit::models
