// What a family's file describes its model with.
#pragma once

#include "models/config.hpp"
#include "models/families/config_keys.hpp"

namespace kjit::models {

class Blueprint;

/// Adds steps to one layer. Names are those of its modules, such as "mlp.up_proj".
class LayerBlueprint {
 public:
  struct Module {
    std::string_view name;
    int rows;
    bool delicate = false;
  };

  LayerBlueprint(Blueprint& model, int index);

  void norm(std::string_view name);

  /// Modules that read the same x, as one projection.
  void project(std::initializer_list<Module> modules, bool bias = false, Gate gate = Gate::none);

  /// Projects x, and adds that to the hidden state: after a norm, if one is named.
  void add(std::string_view name, bool bias = false, std::string_view post_norm = {});

  /// An attention or a recurrence over x.
  template <class Mixer>
  void mix(Mixer mixer) {
    width_ = mixer.outputs();
    steps().emplace_back(std::move(mixer));
  }

  /// The usual q_proj, k_proj and v_proj, and then the attention. `head_norms` adds q_norm and k_norm.
  void attend(Attention attention, bool bias = false, bool head_norms = false);

  /// The usual gate_proj and up_proj.
  void expand(bool bias = false);

  /// The usual second half of a layer, from post_attention_layernorm to down_proj.
  void mlp(bool bias = false);

  Weight tensor(std::string_view name, const Dims& shape, DType dtype = DType::bf16) const;
  std::string name_of(std::string_view name) const { return prefix_ + std::string{name}; }

 private:
  Layer& steps();

  Blueprint& model_;
  int index_;
  std::string prefix_;
  int width_ = 0;  // of x
};

class Blueprint {
 public:
  Blueprint(const Json& json, bool in_text_config) : keys{json}, nested{in_text_config} {}

  /// Reads the sizes, and describes all but the layers. `defaults` are transformers', for keys that are left
  /// out.
  void begin(Json::Object defaults = {}, NormWeight norms = NormWeight::plain);

  int layers() const { return static_cast<int>(config.layers.size()); }
  LayerBlueprint layer(int index) { return {*this, index}; }

  /// Over all keys, and with no rotation yet.
  Attention read_attention();

  /// Whether each layer is of the type `other`, and not full_attention: by layer_types, or else as `usual`
  /// says.
  std::vector<bool> read_layer_types(std::string_view other, const std::function<bool(int layer)>& usual);

  /// Each layer's window, which is sliding_window or 0.
  std::vector<int> read_windows(const std::function<bool(int layer)>& usually_slides);

  /// For a family that has none. Without layer_types, transformers' cache would slide all the same.
  void refuse_windows();

  Norm norm(const std::string& name, int width) const;

  Keys keys;
  bool nested;
  ModelConfig config;
  int intermediate = 0;
  Gate gate = Gate::none;
  std::vector<std::string_view> longrope_spellings;

 private:
  void read_gate();

  Norm usual_norm_;
};

}  // namespace kjit::models
