// What the kinds of drafter describe themselves with.
#pragma once

#include "model/drafters/drafter_config.hpp"
#include "model/families/blueprint.hpp"

namespace kjit::models {

/// Its keys are in one of three places, depending on who published it.
class DrafterBlueprint {
 public:
  /// Reads the sizes, the embedding and the head. `section` is the key of an object with the kind's own.
  DrafterBlueprint(const Json& json, std::string_view section, const ModelConfig& its_target,
                   const DrafterTensors& its_tensors);

  /// Those that have a key of the kind's own.
  Keys& keys_with(std::string_view key);

  template <class T>
  T get(std::string_view key, std::optional<T> usual = {}) {
    return keys_with(key).get<T>(key, usual);
  }

  /// The target's hidden states that the config names, or else the `usual` outputs of layers.
  Gather read_taps(const std::vector<double>& usual);

  Norm norm(const std::string& name) const { return model.norm(name, model.config.hidden); }

  /// `fc`, from those states to the drafter's width.
  Projection join(const Gather& states);

  /// Refuses the keys that are left, and packs `model`'s config as the stage that drafts.
  void finish();

  const ModelConfig& target;
  const DrafterTensors& tensors;
  const bool is_speculators;
  Blueprint model;
  DrafterConfig drafter;

 private:
  Keys& top() { return is_speculators ? outer_ : model.keys; }
  void require_fit();
  void choose_table_and_head();
  void map_tokens(int rows);

  Keys outer_;
  std::string section_;
  Keys own_;
};

/// A step that reads an earlier one of its layer, or starts from nothing.
Value append(Layer& layer, decltype(Step::op) op, Value input = Value::hidden);

/// A copy of the target's head, in the format that the drafter's has.
Weight head_like(const ModelConfig& target, const DrafterTensors& tensors);

/// For a drafter of one layer, whose every token reads what the one before has kept. `states` are the steps
/// that make that from the target's, and `own` is the norm on what a draft keeps.
void make_chain(DrafterConfig& drafter, Layer states, const Norm& own, const DrafterTensors& tensors);

DrafterConfig describe_eagle3(const Json& json, const ModelConfig& target, const DrafterTensors& tensors);
DrafterConfig describe_dflash(const Json& json, const ModelConfig& target, const DrafterTensors& tensors);

}  // namespace kjit::models
