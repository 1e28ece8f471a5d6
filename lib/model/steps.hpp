// What a model does to a token, as plain data. A step is an op, and the names of what it reads and writes.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <variant>

#include <kjit/ops/rms_norm.hpp>
#include <kjit/ops/route_experts.hpp>

#include "kernels_src/models/tokens.h"
#include "model/formulas.hpp"
#include "model/weight.hpp"

namespace kjit::models {

/// How an op's pages are kept in a cache in FP8.
struct CacheFormat {
  DType dtype(DType of_cache) const { return exact ? DType::bf16 : of_cache; }
  bool has_row_scales(DType of_cache) const { return dtype(of_cache) == DType::e4m3 && key_scales.empty(); }

  bool exact = false;               // they stay in bf16
  std::vector<float> key_scales{};  // this and the next: of each head, if the checkpoint has them
  std::vector<float> value_scales{};
};

/// What an op keeps from one pass to the next.
struct State {
  struct Part {
    DType dtype;
    Dims shape;
  };

  std::vector<Dims> of_token{};     // in the KV cache's pages, each [heads, dim]
  int window = 0;                   // of those tokens; 0 for all
  std::vector<Part> of_sequence{};  // in a slot
  CacheFormat format{};
};

/// hidden = table[token] * scale
struct Lookup {
  Weight table;
  double scale = 1;
};

/// y = rms(x) * weight. With a side input, x is the sum of the two.
struct Norm {
  Weight weight;
  NormWeight kind = NormWeight::plain;
  double epsilon = 0;
  Weight rescale{};  // if it adds: one number, by which the hidden state is then multiplied
};

/// How ranks share a projection.
enum class Split {
  none,
  by_outputs,  // each has the rows that its share of the reader needs
  by_inputs,   // each has a term of the result
};

/// y = W x + bias. With a gate, W has the gate's rows and then the up rows.
struct Projection {
  /// Whether its product can, which needs each gate row beside its up row.
  bool applies_gate() const {
    return gate && slabs.size() == 1 && (!slabs[0]->packing || slabs[0]->packing->format.gated);
  }

  std::vector<Weight> slabs;  // of W's rows: one, unless its parts differ in format
  Weight bias;
  int inputs = 0;
  int outputs = 0;
  Gate gate{};
  Split split = Split::none;
  ValueChange change{};
};

/// Longrope turns all of a sequence by other frequencies once that is long.
enum class Reach { near, far };

struct Rotation {
  const std::vector<double>& frequencies_at(Reach reach) const {
    return reach == Reach::far && !far_frequencies.empty() ? far_frequencies : frequencies;
  }

  std::vector<double> frequencies;  // of each pair that turns, if any does
  std::vector<double> far_frequencies;
  double scale = 1;

  // A query is also multiplied by 1 + growth * ln(1 + position / period), with a whole quotient.
  double query_growth = 0;
  int growth_period = 1;
};

/// Which of its pass's tokens a token attends to.
enum class Sight {
  causal,
  both_ways,
  none,  // the step caches its keys, and has no output; it may have no query heads
};

/// GQA, which ranks share by heads. x holds the queries, keys and values. With a gate, each head's query is
/// followed by its gate.
struct Attention {
  int query_rows() const { return query_heads * head_dim * (gated ? 2 : 1); }
  int key_rows() const { return kv_heads * head_dim; }
  int first_value() const { return query_rows() + (values_from_keys ? 0 : key_rows()); }
  int inputs() const { return lender ? query_rows() : first_value() + key_rows(); }
  int outputs() const { return query_heads * head_dim; }
  bool sees_all_before() const { return sight == Sight::causal && window == 0 && first_key == 0; }
  State state() const {
    if (lender) return {};
    return {{Dims{kv_heads, head_dim}, Dims{kv_heads, head_dim}}, window, {}, cache_format};
  }
  std::vector<Weight> weights() const { return {query_norm.weight, key_norm, sinks}; }

  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  double scale = 0;  // of the scores
  int window = 0;    // the keys that a token sees, its own included; 0 for all
  bool gated = false;
  Rotation rotation;
  Norm query_norm;  // of each head, if it has a weight
  Weight key_norm;  // as the queries' but for the weight
  Sight sight = Sight::causal;
  int first_key = 0;  // earlier ones are hidden from all but their own token
  ScoreChange score{};
  CacheFormat cache_format{};
  Weight sinks{};                  // one more score for each head, which has no value
  bool joint_norms = false;        // each of the two norms is of all heads at once
  bool normalizes_values = false;  // with no weight
  bool values_from_keys = false;   // as those are before their norm; x then has no values
  std::optional<int> lender{};     // the layer whose keys and values it reads; x then has only queries
};

/// DeepSeek's multi-head latent attention. To the cache it has one KV head, whose key is a latent and then a
/// rotated part. x holds the queries, or what they are made from, and then that key.
struct Mla : Attention {
  int latent_dim() const { return head_dim - rotary_dim; }
  int query_dim() const { return plain_dim + rotary_dim; }
  int first_latent() const { return query ? query->inputs : query_heads * query_dim(); }
  int outputs() const { return query_heads * value_dim; }
  State state() const { return {{Dims{1, head_dim}}}; }
  std::vector<Weight> weights() const { return {query_norm.weight, latent_norm.weight, expansion}; }

  int plain_dim = 0;  // of a query, ahead of its rotated part
  int rotary_dim = 0;
  int value_dim = 0;
  bool interleaved = true;            // neighbours turn together
  std::optional<Projection> query{};  // after the `query_norm`, which here is of all its inputs
  Norm latent_norm{};
  Weight expansion{};  // from a latent to each head's plain key and its value
};

/// A mixture of experts: the weighted sum of x's chosen ones, each an MLP, and of any shared one. A rank has
/// whole experts. The router reads the side input, if there is one.
struct Moe {
  struct Shared {
    Projection expand;
    Projection contract;
    bool gated = false;  // by the sigmoid of one more output of the router
  };

  std::vector<Weight> weights() const { return {bias, gate_up, down, gate_up_bias, down_bias, scales}; }
  int inputs() const { return static_cast<int>(gate_up->shape[1]); }

  RouteExpertsSpec routing;
  Projection router;
  Weight bias;               // of the routing
  int width = 0;             // of an expert
  Gate gate = Gate::silu();  // without one, there are only up rows
  Weight gate_up;            // a stack, as is `down`
  Weight down;
  std::optional<Shared> shared{};
  int first_expert = 0;   // of the stacks, which may be one rank's share
  Weight gate_up_bias{};  // stacks too, if it has them
  Weight down_bias{};
  ValueChange change{};  // in place of a gate
  Weight scales{};       // of the routing
};

/// What the recurrences share: a convolution of some channels of x, heads that fade, and a gated norm of
/// their outputs. Ranks share one by heads.
struct Recurrence {
  int conv_width = 0;
  Weight taps;
  Weight conv_bias;
  Weight a_log;
  Weight dt_bias;
  Norm output_norm;
};

/// Gated DeltaNet. x holds q, k and v, which are the channels, and then z, a and b.
struct DeltaNet : Recurrence {
  int key_rows() const { return key_heads * key_dim; }
  int outputs() const { return value_heads * value_dim; }
  static int first_channel() { return 0; }
  int channels() const { return 2 * key_rows() + outputs(); }
  int first_a() const { return channels() + outputs(); }
  int inputs() const { return first_a() + 2 * value_heads; }
  std::vector<Weight> weights() const { return {taps, a_log, dt_bias, output_norm.weight}; }

  /// The convolution's latest inputs, and the recurrence's matrix.
  State state() const {
    return {.of_sequence = {{DType::bf16, {conv_width - 1, channels()}},
                            {DType::f32, {value_heads, key_dim, value_dim}}}};
  }

  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
};

/// Mamba-2. x holds z, then u, b and c, which are the channels, and then dt. The norm is of each group's
/// gated outputs.
struct Mamba : Recurrence {
  int outputs() const { return heads * head_dim; }
  int group_rows() const { return groups * state_dim; }
  int first_channel() const { return outputs(); }
  int channels() const { return outputs() + 2 * group_rows(); }
  int first_dt() const { return first_channel() + channels(); }
  int inputs() const { return first_dt() + heads; }
  std::vector<Weight> weights() const { return {taps, conv_bias, a_log, dt_bias, skip, output_norm.weight}; }

  State state() const {
    return {.of_sequence = {{DType::bf16, {conv_width - 1, channels()}},
                            {DType::f32, {heads, head_dim, state_dim}}}};
  }

  int heads = 0;
  int groups = 0;
  int head_dim = 0;
  int state_dim = 0;
  Weight skip{};
};

/// y = gate(x, (norm(projection(embedding)) + own) / sqrt(2)), where both lookups are of the token. It is a
/// layer's own input in Gemma 4. Every rank has all of it.
struct TokenGate {
  int outputs() const { return projection.outputs; }
  std::vector<Weight> weights() const { return {embedding.table, norm.weight, own.table}; }

  Lookup embedding;
  Projection projection;
  Norm norm;
  Lookup own;
  Gate gate;
};

/// y = some vectors, end to end. If y is the hidden state, that starts from them.
struct Gather {
  using From = device::RowSource;

  struct Part {
    From from;
    int width;
    Norm norm{};  // if it has a weight
    Weight table{};
    int tap = 0;
  };

  int outputs() const {
    return std::transform_reduce(parts.begin(), parts.end(), 0, std::plus{}, std::mem_fn(&Part::width));
  }

  std::vector<Weight> weights() const {
    std::vector<Weight> all;
    for (const Part& part : parts) all.insert(all.end(), {part.norm.weight, part.table});
    return all;
  }

  std::vector<Part> parts;
};

/// Keeps x in the KV cache, for the next token's Gather. It has no output.
struct Keep {
  std::vector<Weight> weights() const { return {norm.weight}; }

  Norm norm{};  // if it has a weight
};

/// Names a vector that each token has. The hidden state lasts through the layers, and a step that writes it
/// adds to it. A layer numbers its other values itself, and each has one writer.
enum class Value { hidden };

struct Step {
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&op);
  }

  bool adds() const { return output == Value::hidden; }
  bool reads(Value value) const { return input == value || side == value; }

  std::variant<Norm, Projection, Attention, Mla, DeltaNet, Mamba, Moe, TokenGate, Gather, Keep> op;
  Value input;
  Value output;
  bool all_reduce = false;      // each rank has a term of the op's result, and the output is their sum
  std::optional<Value> side{};  // a second input
};

/// In the order in which they run.
using Layer = std::vector<Step>;

/// Null for the hidden state.
auto* writer_of(auto& layer, Value value) {
  const auto found = std::ranges::find(layer, value, &Step::output);
  return value != Value::hidden ? &*found : nullptr;
}

/// Null unless the value has just one.
inline const Step* reader_of(const Layer& layer, Value value) {
  const auto reads = [value](const Step& step) { return step.reads(value); };
  const bool one = value != Value::hidden && std::ranges::count_if(layer, reads) == 1;
  return one ? &*std::ranges::find_if(layer, reads) : nullptr;
}

/// Calls `visit` with a step's op if that is a projection, or with each that is part of it.
void for_each_projection(auto& step, const auto& visit) {
  if (auto* projection = std::get_if<Projection>(&step.op)) visit(*projection);
  if (auto* mla = std::get_if<Mla>(&step.op); mla != nullptr && mla->query) visit(*mla->query);
  if (auto* gate = std::get_if<TokenGate>(&step.op)) visit(gate->projection);
  if (auto* moe = std::get_if<Moe>(&step.op)) {
    visit(moe->router);
    if (!moe->shared) return;
    visit(moe->shared->expand);
    visit(moe->shared->contract);
  }
}

/// Of either kind, or null.
inline Attention* attention_of(Step& step) {
  Attention* usual = std::get_if<Attention>(&step.op);
  return usual != nullptr ? usual : std::get_if<Mla>(&step.op);
}

/// Its weights that a checkpoint may quantise.
std::vector<Weight> matrices_of(const Step& step);

/// logits = cap(W norm(hidden))
struct Head {
  Norm norm;  // if it has a weight
  Weight weight;
  ScoreChange cap{};  // which rises with the score
  Weight screen{};    // a copy in INT8, which finds the few rows that could have the best logit
};

}  // namespace kjit::models
