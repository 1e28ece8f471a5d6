// compressed-tensors: groups of settings, each for the modules that it targets. kjit's own format adds 2:4 to
// it.

#include <algorithm>

#include "core/math.hpp"
#include "model/formats/pattern.hpp"
#include "model/formats/scheme.hpp"

namespace kjit::models {
namespace {

using formats::one_of;

/// How weights or inputs are rounded.
struct Arguments {
  Arguments(const Json& json, bool own) {
    Keys keys{json};
    const int bits = keys.get<int>("num_bits", 8);
    kind = one_of(keys, "type", {"int", "float"});
    symmetric = keys.get<bool>("symmetric", true);
    const Json* when = keys.find("dynamic");
    dynamic = (when != nullptr && *when == Json{"local"}) || keys.get<bool>("dynamic", false);
    group_size = formats::read_group_size(keys, -1);
    type = device::weight_type(bits, kind == "int", group_size);
    strategy = keys.word("strategy", group_size > 0                       ? "group"
                                     : keys.find("group_size") != nullptr ? "channel"
                                                                          : "tensor");
    if (strategy == "block") {
      formats::require_fp8_blocks(keys, "block_structure");
      group_size = formats::fp8_block;
    }
    if ((strategy.ends_with("group") || strategy == "block") != (group_size > 0))
      fail("the strategy {} does not go with a group_size of {}", quote(strategy), group_size);
    if (type == ops::WeightType::count || (!is_integer(type) && !symmetric))
      fail(
          "{} bits of the type {} are not supported; int is with 4, 6 or 8, and symmetric float with 8, "
          "or with 4 in groups of 16 or 32",
          bits, kind);
    sparse = own && one_of(keys, "sparsity", {"none", "2:4"}) == "2:4";
    if (sparse && (!is_integer(type) || !symmetric)) fail("2:4 needs symmetric integers");
    keys.pass_over({"actorder", "observer", "observer_kwargs", "scale_dtype", "zp_dtype"});
    keys.finish();
  }

  void require_strategy(std::initializer_list<std::string_view> served) const {
    if (std::ranges::count(served, strategy) == 0)
      fail("the strategy {} is not supported for {} {}; these are: {}", quote(strategy),
           dynamic ? "dynamic" : "static", kind, join(served));
  }

  int bits() const { return element_of(type).bits; }

  std::string kind;
  ops::WeightType type;
  bool symmetric;
  bool dynamic;
  bool sparse;
  int group_size;
  std::string strategy;
};

Arguments read_weights(const Json& json, bool own) {
  Arguments weights{json, own};
  if (weights.dynamic) fail("dynamic: true is not supported");
  if (is_fp4(weights.type)) {
    weights.require_strategy({weights.type == ops::WeightType::nvfp4 ? "tensor_group" : "group"});
    return weights;
  }
  weights.require_strategy({"tensor", "channel", is_integer(weights.type) ? "group" : "block"});
  return weights;
}

/// FP4 inputs need FP4 tensor cores. Without those, engines leave them in 16 bits.
std::optional<InputRounding> read_inputs(const Json& json, ops::WeightType of_weights) {
  const Arguments inputs{json, false};
  if (is_fp4(of_weights) && inputs.type == of_weights) return {};
  if (is_fp4(of_weights)) fail("FP4 weights take inputs of their own format, or plain ones");
  if (inputs.bits() != 8) fail("num_bits: 8 is supported, got {}", inputs.bits());
  // One dynamic scale for all would make a token depend on its batch.
  if (inputs.dynamic) inputs.require_strategy({"token", "group"});
  if (!inputs.dynamic) inputs.require_strategy({"tensor"});
  return InputRounding{is_integer(inputs.type) ? DType::i8 : DType::e4m3, inputs.group_size,
                       !inputs.symmetric, inputs.dynamic ? std::nullopt : std::optional{1.0F}};
}

std::string read_format(Keys& keys, const std::string& usual) {
  if (keys.find("format") == nullptr) return usual;
  return one_of(keys, "format",
                {"pack-quantized", "float-quantized", "int-quantized", "naive-quantized",
                 "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"});
}

/// What modules are chosen for, by a name, by "re:" and a pattern, or by their class.
class Targets {
 public:
  /// A target that comes again takes the earlier one's place.
  void add(const std::string& target, std::size_t choice) {
    if (target.starts_with("re:")) {
      patterns_.insert_or_assign(target, std::pair{Pattern{std::string_view{target}.substr(3)}, choice});
    } else {
      names_[target] = choice;
    }
  }

  /// A name wins over a pattern, and that over the class. Of patterns, the first in the alphabet wins.
  std::optional<std::size_t> choice_for(const std::string& module) const {
    for (const std::string& name : formats::names_of(module)) {
      if (names_.contains(name)) return names_.at(name);
      for (const auto& [text, target] : patterns_) {
        if (target.first.matches(name)) return target.second;
      }
    }
    return names_.contains("Linear") ? std::optional{names_.at("Linear")} : std::nullopt;
  }

 private:
  std::map<std::string, std::size_t> names_;
  std::map<std::string, std::pair<Pattern, std::size_t>> patterns_;
};

struct Group {
  Group(const Json& json, const std::string& usual_format, bool own)
      : weights{blaming("weights", [&] { return read_weights(json.at("weights"), own); })} {
    Keys keys{json};
    const std::string format = read_format(keys, usual_format);
    packed = format == "pack-quantized";
    const bool is_other_fp4 =
        format.ends_with("fp4-pack-quantized") && !format.starts_with(element_of(weights.type).name);
    if (is_other_fp4 || (packed ? !is_integer(weights.type) : weights.sparse))
      fail("the format {} does not go with these weights", quote(format));
    if (const Json* found = keys.find("input_activations"))
      inputs = blaming("input_activations", [&] { return read_inputs(*found, weights.type); });
    keys.refuse("output_activations");
    keys.pass_over({"weights"});
    targets = formats::names_in(keys, "targets");
    keys.finish();
  }

  Arguments weights;
  std::optional<InputRounding> inputs;
  bool packed;
  std::vector<std::string> targets;
};

void describe_packed(StoredMatrix& matrix, const StoredModule& module, const Arguments& weights) {
  const auto row_words = [&](int bits) {
    return ceil_div(module.inputs / (weights.sparse ? 2 : 1) * bits, 32);
  };
  matrix.words = {module / "weight_packed", "I32", {module.rows, row_words(weights.bits())}};
  matrix.values.fields = device::Fields::in_rows(weights.bits(), 32 * matrix.words.shape[1]);
  matrix.shape = module / "weight_shape";
  if (!weights.sparse) return;
  ops::require_multiple("the inputs of " + module.name, module.inputs, 4);
  matrix.places = {module / "weight_places", "I32", {module.rows, row_words(2)}};
  matrix.values.place_fields = device::Fields::in_rows(2, 32 * matrix.places->shape[1]);
}

/// Early files have them as bytes even beside packed weights.
void describe_zeros(StoredMatrix& matrix, const StoredModule& module, const Group& group) {
  if (group.weights.strategy == "tensor")
    fail("{}: one zero point for a whole tensor is not supported", quote(module.name));
  const int bits = group.weights.bits();
  const StoredTensor* found = module.find("weight_zero_point");
  if (found != nullptr ? found->dtype == "I8" : !group.packed) {
    matrix.zeros = {module / "weight_zero_point", "I8", {module.rows, matrix.groups()}};
    matrix.zero_fields = device::Fields::of_bytes(matrix.groups());
  } else {
    matrix.zeros = {module / "weight_zero_point", "I32", {ceil_div(module.rows * bits, 32), matrix.groups()}};
    matrix.zero_fields = {bits, true, 32, 32LL * matrix.groups()};
  }
}

class CompressedTensors final : public Scheme {
 public:
  CompressedTensors(Keys& keys, bool own) {
    for (const char* key : {"transform_config", "moe_sparsity_config"}) keys.refuse(key);
    // Older releases describe the weights' zeros even where they store them as they are.
    if (Keys{keys.object("sparsity_config")}.word("format", "") != "dense") keys.refuse("sparsity_config");
    scales_cache = !keys.object("kv_cache_scheme").object().empty();
    one_of(keys, "quantization_status", {"compressed", "frozen", "calibration"});
    const std::string format = read_format(keys, "");
    for (const auto& group : keys.object("config_groups").object()) {
      blaming(quote(group.first), [&] {
        for (const std::string& target : groups_.emplace_back(group.second, format, own).targets)
          targets_.add(target, groups_.size() - 1);
      });
    }
    if (groups_.empty() && !scales_cache && keys.object("sparsity_config").object().empty())
      fail("config_groups is missing");
    for (const std::string& target : formats::names_in(keys, "ignore")) ignored_.add(target, 0);
    keys.pass_over(
        {"version", "global_compression_ratio", "run_compressed", "dequantize", "use_optimized_inference"});
  }

  bool skips(const std::string& module) const override {
    return !targets_.choice_for(module) || ignored_.choice_for(module);
  }

  StoredMatrix describe(const StoredModule& module) const override {
    const std::optional<std::size_t> choice = targets_.choice_for(module.name);
    if (!choice) fail("{} is quantised, and none of the config_groups targets it", quote(module.name));
    const Group* group = &groups_[*choice];
    const Arguments& weights = group->weights;
    StoredMatrix matrix{module, group->packed ? weights.bits() : 8, weights.group_size};
    if (is_fp4(weights.type)) {
      matrix.hold_fp4(module, weights.type, ".weight_packed", ".weight_scale");
      if (weights.type == ops::WeightType::nvfp4) matrix.global_scale = module / "weight_global_scale";
      matrix.divides = true;
      matrix.passed_over = module / "input_global_scale";
      return matrix;
    }
    matrix.hold_bytes(module, weights.type, "weight_scale",
                      weights.strategy == "tensor"  ? module.rows
                      : weights.strategy == "block" ? formats::fp8_block
                                                    : 1);
    if (group->packed) describe_packed(matrix, module, weights);
    if (!weights.symmetric) describe_zeros(matrix, module, *group);
    matrix.group_index = module / "weight_g_idx";
    matrix.rounding = group->inputs;
    if (matrix.rounding && matrix.rounding->group_size >= module.inputs) matrix.rounding->group_size = 0;
    if (matrix.rounding && matrix.rounding->scale) matrix.input_scale = module / "input_scale";
    if (!matrix.input_scale.empty() && matrix.rounding->asymmetric)
      matrix.input_zero = module / "input_zero_point";
    return matrix;
  }

 private:
  std::vector<Group> groups_;
  Targets targets_;
  Targets ignored_;
};

}  // namespace

std::shared_ptr<const Scheme> formats::compressed_tensors(Keys& keys) {
  return std::make_shared<CompressedTensors>(keys, false);
}

std::shared_ptr<const Scheme> formats::own(Keys& keys) {
  if (const int version = keys.count("version", INT32_MAX); version > own_version)
    fail("it has format version {}, and this kjit reads up to {}; update kjit", version, own_version);
  return std::make_shared<CompressedTensors>(keys, true);
}

}  // namespace kjit::models
