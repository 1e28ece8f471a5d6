#include "models/rotation.hpp"

#include <algorithm>

#include <kjit/ops/rope_scaling.hpp>

#include "ops/rotary/rotary.hpp"

namespace kjit::models {
namespace {

void read_yarn(Keys& rope, int dim, double theta, int original, ModelConfig& config) {
  const auto unless_zero = [&](std::string_view key, double usual) {
    const auto value = rope.get<double>(key, 0);
    return value != 0 ? value : usual;
  };
  const YarnScaling yarn{rope.get<double>("factor", 1.0 * config.max_positions / original), original,
                         unless_zero("beta_fast", 32), unless_zero("beta_slow", 1),
                         rope.get<bool>("truncate", true)};
  config.attention.frequencies = yarn_frequencies(dim, theta, yarn);

  const auto weighted = [&](double weight) { return 1 + weight * (yarn_scale(yarn) - 1); };
  const double mscale = unless_zero("mscale", 0);
  const double all_dim = unless_zero("mscale_all_dim", 0);
  config.attention.rotary_scale =
      rope.get<double>("attention_factor",
                       mscale != 0 && all_dim != 0 ? weighted(mscale) / weighted(all_dim) : yarn_scale(yarn));
  config.max_positions =
      static_cast<int>(std::clamp<double>(original * yarn.factor, config.max_positions, max_model_positions));
}

/// transformers drops all of rope_parameters for a rope_scaling, its theta too, which nobody means.
void require_same(Keys& replaced, std::string_view key, double used) {
  const auto lost = replaced.get<double>(key, used);
  if (lost == used) return;
  fail(
      "rope_scaling takes the place of rope_parameters, so {0} would be {1} and not {2}: put {0} in "
      "rope_scaling",
      key, used, lost);
}

}  // namespace

void read_rotation(Keys& keys, double usual_share, ModelConfig& config) {
  static const Json empty = Json::Object{};
  const auto object = [&](std::string_view key) -> const Json& {
    const Json* found = keys.find(key);
    if (found != nullptr) blaming(key, [&] { found->object(); });
    return found != nullptr ? *found : empty;
  };
  const bool scaled = object("rope_scaling") != empty;
  const std::string name = scaled ? "rope_scaling" : "rope_parameters";
  Keys rope{object(name)};
  if (rope.find("full_attention") != nullptr) fail("{} for each layer type is not supported", name);
  rope.pass_over({"mrope_section", "mrope_interleaved"});  // text has one position on all axes

  const auto theta = rope.get<double>("rope_theta", keys.get<double>("rope_theta", 10000));
  const auto share =
      rope.get<double>("partial_rotary_factor", keys.get<double>("partial_rotary_factor", usual_share));
  Keys parameters{object("rope_parameters")};
  if (scaled && rope.find("rope_theta") == nullptr) require_same(parameters, "rope_theta", theta);
  if (scaled && rope.find("partial_rotary_factor") == nullptr)
    require_same(parameters, "partial_rotary_factor", share);
  ops::require_positive("rope_theta", theta);
  if (share != 1 && usual_share == 1) fail("a partial_rotary_factor is not supported for this model_type");
  AttentionShape& shape = config.attention;
  const int dim = share > 0 && share <= 1 ? static_cast<int>(shape.head_dim * share) : 0;
  if (dim == 0 || dim % 2 != 0)
    fail("partial_rotary_factor: {} of a head_dim of {} is no whole number of pairs", share, shape.head_dim);

  const std::string type = rope.word("rope_type", rope.word("type", "default"));
  if (const std::string older = rope.word("type", type); older != type)
    config.unused.push_back(
        fmt::format("{}.type {}, beside the rope_type {}", name, quote(older), quote(type)));
  const auto original = [&] {
    constexpr std::string_view key = "original_max_position_embeddings";
    return keys.count(key, INT32_MAX, rope.count(key, INT32_MAX, config.max_positions));
  };
  shape.rotary_scale = 1;
  if (type == "default") {
    shape.frequencies = ops::geometric_frequencies(dim / 2, dim, theta);
  } else if (type == "llama3") {
    shape.frequencies = llama3_frequencies(dim, theta,
                                           {rope.get<double>("factor"), rope.get<double>("low_freq_factor"),
                                            rope.get<double>("high_freq_factor"), original()});
  } else if (type == "yarn") {
    read_yarn(rope, dim, theta, original(), config);
  } else {
    fail("the rope_type {} is not supported; default, llama3 and yarn are", quote(type));
  }
  for (const std::string& key : rope.unread())
    config.unused.push_back(quote(fmt::format("{}.{}", name, key)));
}

}  // namespace kjit::models
