#include <algorithm>
#include <cmath>

#include <kjit/ops/rope_scaling.hpp>

#include "core/text.hpp"
#include "model/families/blueprint.hpp"
#include "ops/rotary/rotary.hpp"

namespace kjit::models {
namespace {

/// One rope_type for each method.
class Scaling {
 public:
  Scaling(Blueprint& model, Keys& rope, int dim, double theta)
      : model_{model}, rope_{rope}, dim_{dim}, theta_{theta} {}

  Rotation plain() const { return {ops::geometric_frequencies(dim_ / 2, dim_, theta_)}; }

  Rotation linear() const {
    return {divided("factor", std::vector<double>(dim_ / 2, rope_.get<double>("factor")))};
  }

  /// All of a head has pairs, and the first so many turn.
  Rotation proportional() const {
    const auto share = rope_.get<double>("partial_rotary_factor", 1);
    if (!(share >= 0 && share <= 1)) fail("partial_rotary_factor: expected 0 to 1, got {}", share);
    Rotation rotation{divided("factor", std::vector<double>(dim_ / 2, rope_.get<double>("factor", 1)))};
    std::fill(rotation.frequencies.begin() + static_cast<int>(share * dim_ / 2), rotation.frequencies.end(),
              0);
    return rotation;
  }

  Rotation llama3() const {
    return {llama3_frequencies(dim_, theta_,
                               {rope_.get<double>("factor"), rope_.get<double>("low_freq_factor"),
                                rope_.get<double>("high_freq_factor"), original()})};
  }

  Rotation yarn() const {
    const auto unless_zero = [&](std::string_view key, double usual) {
      const auto value = rope_.get<double>(key, 0);
      return value != 0 ? value : usual;
    };
    const YarnScaling yarn{factor(), original(), unless_zero("beta_fast", 32), unless_zero("beta_slow", 1),
                           rope_.get<bool>("truncate", true)};
    Rotation rotation{yarn_frequencies(dim_, theta_, yarn)};

    const auto weighted = [&](double weight) { return 1 + weight * (yarn_scale(yarn) - 1); };
    const double mscale = unless_zero("mscale", 0);
    const double all_dim = unless_zero("mscale_all_dim", 0);
    rotation.scale = rope_.get<double>("attention_factor", mscale != 0 && all_dim != 0
                                                               ? weighted(mscale) / weighted(all_dim)
                                                               : yarn_scale(yarn));
    int& positions = model_.config.max_positions;
    positions =
        static_cast<int>(std::clamp<double>(original() * yarn.factor, positions, max_model_positions));
    return rotation;
  }

  Rotation longrope() const {
    int& near = model_.config.near_positions;
    if (near != max_model_positions && near != original())
      fail("original_max_position_embeddings differs between the types of layer");
    near = original();
    const auto by = [&](std::string_view key) { return divided(key, rope_.get<std::vector<double>>(key)); };
    const double usual = factor() <= 1 ? 1 : std::sqrt(1 + std::log(factor()) / std::log(original()));
    return {by("short_factor"), by("long_factor"), rope_.get<double>("attention_factor", usual)};
  }

 private:
  int original() const {
    constexpr std::string_view key = "original_max_position_embeddings";
    return model_.keys.count(key, INT32_MAX, rope_.count(key, INT32_MAX, stated_positions()));
  }

  int stated_positions() const { return model_.keys.get<int>("max_position_embeddings"); }
  double factor() const { return rope_.get<double>("factor", 1.0 * stated_positions() / original()); }

  std::vector<double> divided(std::string_view key, const std::vector<double>& factors) const {
    std::vector<double> frequencies = plain().frequencies;
    if (factors.size() != frequencies.size())
      fail("{}: expected one for each of {} pairs, got {}", key, frequencies.size(), factors.size());
    for (std::size_t i = 0; i < factors.size(); ++i) {
      ops::require_positive(key, factors[i]);
      frequencies[i] /= factors[i];
    }
    return frequencies;
  }

  Blueprint& model_;
  Keys& rope_;
  int dim_;
  double theta_;
};

double share_of(Blueprint& model, Keys& rope) {
  return rope.get<double>("partial_rotary_factor", model.keys.get<double>("partial_rotary_factor", 1));
}

int rotated_dim(Blueprint& model, Keys& rope, int head_dim) {
  const double share = share_of(model, rope);
  if (share != 1 && !model.keys.has_default("partial_rotary_factor"))
    fail("a partial_rotary_factor is not supported for this model_type");
  const int dim = share > 0 && share <= 1 ? static_cast<int>(head_dim * share) : 0;
  if (dim == 0 || dim % 2 != 0)
    fail("partial_rotary_factor: {} of a head_dim of {} is no whole number of pairs", share, head_dim);
  return dim;
}

/// transformers drops all of rope_parameters for a rope_scaling, its theta too, which nobody means.
void require_kept(Keys& scaling, Keys& replaced, std::string_view key, double used) {
  const auto lost = replaced.get<double>(key, used);
  if (scaling.find(key) != nullptr || lost == used) return;
  fail(
      "rope_scaling takes the place of rope_parameters, so {0} would be {1} and not {2}: put {0} in "
      "rope_scaling",
      key, used, lost);
}

}  // namespace

Rotation rotation_from(Blueprint& model, int head_dim, const Json& parameters, std::string_view name,
                       double usual_theta) {
  Keys rope{parameters};
  rope.pass_over({"mrope_section", "mrope_interleaved"});  // text has one position on all axes
  const auto theta = rope.get<double>("rope_theta", usual_theta);
  ops::require_positive("rope_theta", theta);

  const auto spelt = [&](const std::string& type) {
    return model.rope_spellings.contains(type) ? model.rope_spellings.at(type) : type;
  };
  const std::string type = spelt(rope.word("rope_type", rope.word("type", "default")));
  if (const std::string older = spelt(rope.word("type", type)); older != type)
    model.config.unused.push_back(
        fmt::format("{}.type {}, beside the rope_type {}", name, quote(older), quote(type)));
  const Scaling scaling{model, rope, type == "proportional" ? head_dim : rotated_dim(model, rope, head_dim),
                        theta};
  const auto rotate = [&] {
    if (type == "proportional") return scaling.proportional();
    if (type == "default") return scaling.plain();
    if (type == "linear") return scaling.linear();
    if (type == "llama3") return scaling.llama3();
    if (type == "longrope") return scaling.longrope();
    if (type == "yarn") return scaling.yarn();
    fail("the rope_type {} is not supported; default, linear, llama3, longrope, proportional and yarn are",
         quote(type));
  };
  Rotation rotation = rotate();
  if (model.grows_queries) {
    rotation.query_growth = rope.get<double>("llama_4_scaling_beta");
    ops::require_not_negative("llama_4_scaling_beta", rotation.query_growth);
    rotation.growth_period = rope.count("original_max_position_embeddings", INT32_MAX);
    rope.pass_over({"max_position_embeddings"});
  }
  // transformers ignores this one, though it is in checkpoints as their makers publish them.
  if (rope.find("attn_factor") != nullptr)
    model.config.unused.push_back(quote(fmt::format("{}.attn_factor", name)));
  rope.pass_over({"original_max_position_embeddings", "finetuned"});
  rope.pass_over_at(
      {{"factor", 1}, {"factor", 1.0}, {"extrapolation_factor", 1}, {"extrapolation_factor", 1.0}});
  rope.finish(model.config.unused, fmt::format("{}.", name));
  return rotation;
}

std::string_view rope_key(Blueprint& model) {
  return model.keys.object("rope_scaling").object().empty() ? "rope_parameters" : "rope_scaling";
}

Rotation read_rotation(Blueprint& model, int head_dim) {
  Keys& keys = model.keys;
  const std::string_view name = rope_key(model);
  Keys rope{keys.object(name)};
  if (rope.find("full_attention") != nullptr)
    fail("{} for each layer type is not supported for this model_type", name);
  const auto theta = keys.get<double>("rope_theta", 10000);
  Keys parameters{keys.object("rope_parameters")};
  require_kept(rope, parameters, "rope_theta", theta);
  require_kept(rope, parameters, "partial_rotary_factor", share_of(model, rope));
  return rotation_from(model, head_dim, keys.object(name), name, theta);
}

}  // namespace kjit::models
