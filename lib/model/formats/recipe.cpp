#include "model/formats/recipe.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/log.hpp"
#include "model/formats/scheme.hpp"

namespace kjit::models {
namespace {

constexpr int least_group = 32;
constexpr int largest_group = 128;

struct Format {
  Format(std::string_view what, std::string_view text) {
    constexpr auto names = std::to_array<std::string_view>(
        {"int4", "int6", "int8", "fp8", "nvfp4", "mxfp4", "int4-2:4", "int6-2:4", "int8-2:4"});
    const std::string name = lowercase(trim(text));
    if (std::ranges::count(names, name) == 0)
      fail("{}: expected one of {}; got {}", what, join(names), quote(text));
    while (!name.starts_with(element_of(type).name)) type = ops::WeightType{static_cast<int>(type) + 1};
    bits = element_of(type).bits;
    sparse = name.ends_with("2:4");
  }

  bool is_own() const { return sparse || bits == 6; }
  std::string layout() const {
    if (is_fp4(type)) return fmt::format("{}-pack-quantized", element_of(type).name);
    return is_integer(type) ? "pack-quantized" : "float-quantized";
  }

  /// With 8 bits, zero points gain nothing, and other engines lack them.
  bool has_zero_points() const { return is_integer(type) && !sparse && bits != 8; }

  Json group(const char* target, int group_size, bool zero_points) const {
    if (is_fp4(type)) group_size = element_of(type).group_size;
    const bool grouped = type != ops::WeightType::e4m3 && group_size > 0;
    const bool is_nvfp4 = type == ops::WeightType::nvfp4;
    Json::Object weights{{"num_bits", bits},
                         {"type", is_integer(type) ? "int" : "float"},
                         {"symmetric", !zero_points},
                         {"strategy", is_nvfp4  ? "tensor_group"
                                      : grouped ? "group"
                                                : "channel"},
                         {"group_size", grouped ? Json{group_size} : Json{}}};
    if (sparse) weights.emplace_back("sparsity", "2:4");
    if (is_fp4(type)) weights.emplace_back("scale_dtype", is_nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8");
    const Json by_token = Json::Object{
        {"num_bits", 8}, {"type", "float"}, {"symmetric", true}, {"strategy", "token"}, {"dynamic", true}};
    return Json::Object{{"targets", Json::Array{Json{target}}},
                        {"format", layout()},
                        {"weights", weights},
                        {"input_activations", type == ops::WeightType::e4m3 ? by_token : Json{}}};
  }

  int bits;
  ops::WeightType type{};
  bool sparse;
};

/// "mlp.up_proj", from "model.layers.0.mlp.up_proj.weight". An expert's number becomes a pattern.
std::string kind_of(const Source::Part& part) {
  auto pieces = split(part.fused && !part.is_in_stack() ? part.fused->name : part.name, '.');
  if (part.is_in_stack()) pieces[pieces.size() - 3] = "[0-9]+";
  const std::size_t first = pieces.size() > 4 ? 3 : 1;
  return join(std::span{pieces}.subspan(first, pieces.size() - first - 1), ".");
}

struct Survey {
  Survey(const ModelConfig& config, std::optional<int> asked) {
    std::set<std::string> unfit;
    for (const Weight& matrix : config.matrices()) {
      const auto inputs = static_cast<int>(matrix->shape[1]);
      const bool fits = inputs % least_group == 0 && (matrix->stack == 1 || !matrix->parts[0].delicate);
      for (const Source::Part& part : matrix->parts) {
        if (!fits) unfit.insert(kind_of(part));
        if (part.delicate || !fits) {
          plain.insert(kind_of(part));
        } else if (asked > 0 && inputs % *asked != 0) {
          fail("group_size: {} does not divide the {} inputs of {}", *asked, inputs, kind_of(part));
        } else {
          group_size = std::gcd(group_size, inputs);
        }
      }
    }
    if (config.hidden % least_group != 0)
      fail("hidden_size: quantised layers need a multiple of {}, got {}", least_group, config.hidden);
    if (!unfit.empty())
      log::warn("these stay plain, since their inputs are no multiple of {}: {}", least_group, join(unfit));
    if (asked) group_size = *asked;
  }

  int group_size = largest_group;
  std::set<std::string> plain;
};

}  // namespace

Json Recipe::scheme_for(const ModelConfig& config) const {
  const Format layers{"format", format};
  const auto of_head = head ? std::optional{Format{"head", *head}} : std::nullopt;
  if (group_size && std::ranges::count(std::array{-1, 0, 32, 64, 128}, *group_size) == 0)
    fail("group_size: expected 32, 64, 128, or 0 for a whole row; got {}", *group_size);
  if (group_size > 0 && !is_integer(layers.type) && (!of_head || !is_integer(of_head->type)))
    fail("group_size: {}",
         is_fp4(layers.type) ? "FP4 has groups of its own size" : "fp8 has a scale for each row");
  const Survey survey{config, group_size};

  const bool own = layers.is_own() || (of_head && of_head->is_own());
  Json::Object groups{{"group_0", layers.group("Linear", survey.group_size, layers.has_zero_points())}};
  Json::Array ignored;
  if (of_head)
    groups.emplace_back("group_1",
                        of_head->group("re:.*lm_head$", survey.group_size, of_head->has_zero_points()));
  // transformers cannot load experts that have zero points.
  if (!config.ops_of<Moe>().empty() && layers.has_zero_points() && !own)
    groups.emplace_back("experts", layers.group(R"(re:.*\.experts\.[0-9]+\.)", survey.group_size, false));
  if (!of_head) ignored.emplace_back("re:.*lm_head$");
  for (const std::string& kind : survey.plain)
    ignored.emplace_back(fmt::format("re:.*{}$", join(split(kind, '.'), "\\.")));
  ignored.emplace_back(
      "re:(.*\\.)?(mtp|visual|vision_tower|multi_modal_projector|audio_tower|embed_vision|embed_audio|vision_"
      "embedder)\\.");

  Json::Object scheme{
      {"quant_method", own ? "kjit" : "compressed-tensors"},
      {"format", of_head && of_head->layout() != layers.layout() ? "mixed-precision" : layers.layout()},
      {"quantization_status", "compressed"},
      {"config_groups", groups},
      {"ignore", ignored}};
  if (own) scheme.emplace_back("version", formats::own_version);
  return scheme;
}

}  // namespace kjit::models
