// What a model does to a token, as plain data. Steps share the hidden state, and each hands an x to the next.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include <kjit/ops/packed_weights.hpp>
#include <kjit/ops/rms_norm.hpp>
#include <kjit/ops/route_experts.hpp>

namespace kjit::models {

/// What a checkpoint has done to a quantised matrix's inputs.
struct InputRounding {
  bool operator==(const InputRounding&) const = default;

  DType dtype;         // i8 or e4m3
  int group_size = 0;  // of one token's inputs to a scale; 0 for all
  bool asymmetric = false;
  std::optional<float> scale{};  // if it is fixed, as the zero point then is
  float zero = 0;
  bool on_cpu = true;  // transformers rounds there too
};

/// A quantised matrix, as the GPU keeps it.
struct Packing {
  bool operator==(const Packing&) const = default;

  WeightFormat format;
  std::vector<int> order{};  // of the inputs, if theirs does not keep a group together
  std::optional<InputRounding> inputs{};
};

/// The recipe for one weight: stored tensors, one after the other, and then zeros to fill the shape.
struct Source {
  /// Where a rank's share starts in a stored tensor.
  struct Cut {
    Dims whole;
    int row = 0;
    int column = 0;
  };

  struct Part {
    const Dims& stored_shape() const { return cut ? cut->whole : shape; }

    std::string name;
    Dims shape;
    bool delicate = false;  // too small and too weighty to be worth quantising

    // A checkpoint may keep all experts in one tensor instead, where it starts at this element.
    std::shared_ptr<const Part> fused{};
    std::int64_t first = 0;

    std::optional<Cut> cut{};
  };

  bool is_packed_on_gpu() const { return packing && !widened; }

  /// Of a matrix, without the zeros.
  int rows() const {
    std::int64_t count = 0;
    for (const Part& part : parts) count += part.shape[0];
    return static_cast<int>(count);
  }

  /// Of a matrix, without any scales.
  std::int64_t bytes() const {
    if (!is_packed_on_gpu()) return 2 * shape.elements();
    const WeightFormat& format = packing->format;
    return shape.elements() * (format.sparsity == Sparsity::none ? format.bits : format.bits / 2 + 1) / 8;
  }

  std::vector<Part> parts;
  Dims shape;
  DType dtype = DType::bf16;  // on the GPU
  bool transposed = false;    // the first and the last axis of its parts are swapped
  std::optional<Packing> packing{};
  bool widened = false;  // the GPU keeps it in `dtype`, however it is stored
  int stack = 1;         // so many matrices of one shape and format, each packed by itself
};

/// Null where a step has none. Steps that hold the same one share its memory.
using Weight = std::shared_ptr<const Source>;

/// `linear` takes outputs in multiples of 8, so other counts get rows of zeros.
constexpr int padded_rows(int rows) { return (rows + 7) / 8 * 8; }

/// hidden = table[token] * scale
struct Lookup {
  Weight table;
  double scale = 1;
};

/// x = rms(hidden) * weight
struct Norm {
  Weight weight;
  NormWeight kind = NormWeight::plain;
  double epsilon = 0;
};

/// hidden += rms(x) * weight
struct PostNorm {
  Norm norm;
};

enum class Gate { none, silu, gelu_tanh };

/// x = W x + bias. With a gate, W has the gate's rows and then the up rows.
struct Projection {
  /// Whether its product can, which needs each gate row beside its up row.
  bool applies_gate() const {
    return gate != Gate::none && slabs.size() == 1 && (!slabs[0]->packing || slabs[0]->packing->format.gated);
  }

  std::vector<Weight> slabs;  // of W's rows: one, unless its parts differ in format
  Weight bias;
  int inputs = 0;
  int outputs = 0;
  Gate gate = Gate::none;
  bool residual = false;  // the result is added to the hidden state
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
};

/// x holds the queries, keys and values. With a gate, each head's query is followed by its gate.
struct Attention {
  int query_rows() const { return query_heads * head_dim * (gated ? 2 : 1); }
  int key_rows() const { return kv_heads * head_dim; }
  int inputs() const { return query_rows() + 2 * key_rows(); }
  int outputs() const { return query_heads * head_dim; }

  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  double scale = 0;  // of the scores
  int window = 0;    // the keys that a token sees, its own included; 0 for all
  bool gated = false;
  Rotation rotation;
  Norm query_norm;         // of each head, if it has a weight
  Weight key_norm;         // as the queries' but for the weight
  bool valueless = false;  // the cache has only keys
};

/// DeepSeek's attention. To the cache it has one KV head, whose key is a latent and then a rotated part. x
/// holds the queries, or what they are made from, and then that key.
struct Latent : Attention {
  int latent_dim() const { return head_dim - rotary_dim; }
  int query_dim() const { return plain_dim + rotary_dim; }
  int first_latent() const { return query ? query->inputs : query_heads * query_dim(); }
  int outputs() const { return query_heads * value_dim; }

  int plain_dim = 0;  // of a query, ahead of its rotated part
  int rotary_dim = 0;
  int value_dim = 0;
  bool interleaved = true;            // neighbours turn together
  std::optional<Projection> query{};  // after the `query_norm`, which here is of all its inputs
  Norm latent_norm{};
  Weight expansion{};  // from a latent to each head's plain key and its value
};

/// hidden += the weighted sum of x's chosen experts, each an MLP, and a shared one's output if there is one.
struct Mixture {
  struct Shared {
    Projection expand;
    Projection contract;
    bool gated = false;  // by the sigmoid of one more output of the router
  };

  RouteExpertsSpec routing;
  Projection router;
  Weight bias;    // of the routing
  int width = 0;  // of an expert
  Gate gate = Gate::silu;
  Weight gate_up;  // a stack, as is `down`
  Weight down;
  std::optional<Shared> shared{};
  int first_expert = 0;  // of the stacks, which may be one rank's share
  bool residual = true;  // or else the result is x
};

/// Gated DeltaNet. x holds q, k and v, which are the channels, and then z, a and b.
struct Delta {
  int key_rows() const { return key_heads * key_dim; }
  int outputs() const { return value_heads * value_dim; }
  int channels() const { return 2 * key_rows() + outputs(); }
  int first_a() const { return channels() + outputs(); }
  int inputs() const { return first_a() + 2 * value_heads; }

  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int conv_width = 0;
  Weight taps;
  Weight a_log;
  Weight dt_bias;
  Norm output_norm;
};

/// The collective: each rank has a term, and all get the sum.
enum class Sum {
  of_hidden,
  of_x,
  of_residual,  // of x, and then hidden += x
};

using Step = std::variant<Norm, PostNorm, Projection, Attention, Latent, Delta, Mixture, Sum>;
using Layer = std::vector<Step>;

/// Calls `visit` with a step that is a projection, or with each that is part of it.
template <class AnyStep>
void for_each_projection(AnyStep& step, const auto& visit) {
  if (auto* projection = std::get_if<Projection>(&step)) visit(*projection);
  if (auto* latent = std::get_if<Latent>(&step); latent != nullptr && latent->query) visit(*latent->query);
  if (auto* mixture = std::get_if<Mixture>(&step)) {
    visit(mixture->router);
    if (!mixture->shared) return;
    visit(mixture->shared->expand);
    visit(mixture->shared->contract);
  }
}

/// Its weights that a checkpoint may quantise.
std::vector<Weight> matrices_of(const Step& step);

/// logits = W norm(hidden), and then soft_cap * tanh(logits / soft_cap) unless that is 0.
struct Head {
  Norm norm;
  Weight weight;
  double soft_cap = 0;
};

}  // namespace kjit::models
