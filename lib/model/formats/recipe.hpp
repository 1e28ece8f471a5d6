// The formats that kjit writes, by their names.
#pragma once

#include "core/json.hpp"
#include "model/config.hpp"

namespace kjit::models {

struct Recipe {
  /// As a `quantization_config`. It throws if the recipe is unknown or does not fit the model, and warns of
  /// layers that must stay plain.
  Json scheme_for(const ModelConfig& config) const;

  std::string format;
  std::optional<int> group_size{};
  std::optional<std::string> head{};
};

}  // namespace kjit::models
