// What a family's file describes its model with.
#pragma once

#include <array>

#include "model/config.hpp"
#include "model/families/config_keys.hpp"

namespace kjit::models {

inline constexpr int max_width = 1 << 20;

class Blueprint;

/// A model's layers of experts.
struct ExpertsBlueprint {
  RouteExpertsSpec routing;
  int width;
  std::string module = "mlp";
  std::array<std::string_view, 3> names{"gate_proj", "up_proj", "down_proj"};

  std::string shared{};  // the module of an MLP that every token takes
  int shared_width = 0;
  bool shared_bias = false;
  std::string shared_gate{};

  std::string router = "gate";  // in the module, as is the next
  std::string routing_bias = "gate.e_score_correction_bias";
  bool biased = false;       // the router and the experts' layers
  bool interleaved = false;  // a fused tensor's gate and up rows
  Source::Axes axes = Source::Axes::outputs_first;
};

/// Adds steps to one layer. Names are those of its modules, such as "mlp.up_proj".
class LayerBlueprint {
 public:
  struct Module {
    std::string name;
    int rows;
    bool delicate = false;

    // If it is stored as some of the rows of another, whose name is whole.
    std::string fused{};
    int fused_rows = 0;
    device::RowMap place{};
  };

  struct Wire {
    Value value;
    int width;
  };

  LayerBlueprint(Blueprint& model, Layer& steps, std::string prefix)
      : model_{model}, steps_{steps}, prefix_{std::move(prefix)} {}

  /// Of the hidden state.
  Wire norm(std::string_view name) { return norm({Value::hidden, 0}, name); }
  Wire norm(Wire x, std::string_view name);

  /// Modules that read the same x, as one projection.
  Wire project(Wire x, const std::vector<Module>& modules, bool bias = false, const Gate& gate = {});

  /// Projects x to the width of the hidden state.
  Wire contract(Wire x, std::string_view name, bool bias = false);

  /// Projects x, and adds that to the hidden state: after a norm, if one is named.
  void add(Wire x, std::string_view name, bool bias = false, std::string_view post_norm = {});

  /// An attention or a recurrence.
  Wire mix(Wire x, const auto& mixer) { return append({mixer, x.value}, mixer.outputs()); }

  /// The usual q_proj, k_proj and v_proj, and then the attention. `head_norms` adds q_norm and k_norm.
  Wire attend(Wire x, Attention attention, bool bias = false, bool head_norms = false);

  /// The usual first half of a layer, from input_layernorm to o_proj.
  void attention(const Attention& attention, bool bias = false, bool head_norms = false);

  /// The usual gate_proj and up_proj.
  Wire expand(Wire x, bool bias = false);

  /// The usual second half of a layer, from post_attention_layernorm to down_proj.
  void mlp(bool bias = false);

  /// A projection that is part of another step.
  Projection projection(int inputs, std::span<const Module> modules, bool bias = false,
                        const Gate& gate = {}) const;

  /// In place of `mlp`.
  void experts(const ExpertsBlueprint& experts, std::string_view norm_name = "post_attention_layernorm");

  /// Its experts work on so many features.
  Moe mixture(const ExpertsBlueprint& experts, int features) const;

  /// Gives a recurrence the weights that they all have, in this module.
  void read_recurrence(Recurrence& step, std::string_view module, int channels, int heads,
                       int norm_width) const;

  Weight tensor(std::string_view name, const Dims& shape, DType dtype = DType::bf16) const;
  std::string name_of(std::string_view name) const { return prefix_ + std::string{name}; }

  /// Gives it an output of its own.
  Wire append(Step step, int width);

  /// It adds to the hidden state.
  void add(Step step) { steps_.push_back(std::move(step)); }
  Step& last() { return steps_.back(); }

 private:
  Blueprint& model_;
  Layer& steps_;
  std::string prefix_;
};

class Blueprint {
 public:
  Blueprint(const Json& json, bool in_text_config) : keys{json}, nested{in_text_config} {}

  /// Reads the sizes, and describes all but the layers. `defaults` are transformers', for keys that are left
  /// out.
  void begin(Json::Object defaults = {}, NormWeight norms = NormWeight::plain,
             std::array<std::string_view, 2> table_and_norm = {"embed_tokens", "norm"});

  int layers() const { return static_cast<int>(config.layers.size()); }
  LayerBlueprint layer(int index) {
    return {*this, config.layers.at(index), fmt::format("model.layers.{}.", index)};
  }

  /// `names` are those of MtpHead's modules, in its order. The caller describes the layer.
  LayerBlueprint mtp(const std::string& prefix, const std::array<std::string_view, 5>& names);

  /// Over all keys, and with the usual rotation if it is `rotated`.
  Attention read_attention(bool rotated = true);

  /// Their count is under either of its `spellings`. It passes over what only training uses.
  ExpertsBlueprint read_experts(std::array<std::string_view, 2> spellings, std::string_view width_key,
                                std::string_view top_key = "num_experts_per_tok");

  /// Whether each layer has experts, as Qwen says it.
  std::vector<bool> read_sparse_layers();

  /// Whether each layer is of the type `other`, and not full_attention: by layer_types, or else as `usual`
  /// says.
  std::vector<bool> read_layer_types(std::string_view other, const std::function<bool(int layer)>& usual);

  /// The same for another key: whether each is of the second kind.
  std::vector<bool> read_kinds(std::string_view key, std::array<std::string_view, 2> kinds,
                               const std::function<bool(int layer)>& usual);

  /// Each layer's window, which is sliding_window or 0.
  std::vector<int> read_windows(const std::function<bool(int layer)>& usually_slides);

  /// For a family that has none. Without layer_types, transformers' cache would slide all the same.
  void refuse_windows();

  ScoreChange read_cap(std::string_view key);
  Norm norm(const std::string& name, int width) const;

  /// Passes over the keys that change no logit, and refuses any that is left.
  void finish();

  Keys keys;
  bool nested;
  ModelConfig config;
  int intermediate = 0;
  Gate gate{};
  ValueChange activation{};   // in place of the gate
  double residual_scale = 1;  // of what `add` adds
  std::map<std::string, std::string, std::less<>> rope_spellings;
  bool grows_queries = false;
  bool reads_layer_configs = false;

 private:
  void read_gate();

  Norm usual_norm_;
};

/// From rope_parameters or rope_scaling, and the older keys beside them. A family with a default
/// partial_rotary_factor may turn part of a head. The model's positions grow to what the rotation reaches.
Rotation read_rotation(Blueprint& model, int head_dim);

/// Which of those two holds the parameters.
std::string_view rope_key(Blueprint& model);

/// For a family that finds the parameters itself. `name` is for messages.
Rotation rotation_from(Blueprint& model, int head_dim, const Json& parameters, std::string_view name,
                       double usual_theta);

}  // namespace kjit::models
