// NVIDIA's ModelOpt: NVFP4 or FP8, for all modules or for each its own.

#include <fnmatch.h>

#include <algorithm>

#include "model/formats/scheme.hpp"

namespace kjit::models {
namespace {

using ops::WeightType;

WeightType read_algorithm(Keys& keys) {
  if (keys.find("quant_algo") == nullptr) fail("quant_algo is missing");
  const std::string name = formats::one_of(keys, "quant_algo", {"nvfp4", "w4a16_nvfp4", "fp8"});
  keys.pass_over_at({{"group_size", 16}, {"has_zero_point", false}, {"pre_quant_scale", false}});
  return name == "fp8" ? WeightType::e4m3 : WeightType::nvfp4;
}

class ModelOpt final : public Scheme {
 public:
  explicit ModelOpt(Keys& keys) : plain_{formats::names_in(keys, "ignore")} {
    std::ranges::move(formats::names_in(keys, "exclude_modules"), std::back_inserter(plain_));
    if (keys.word("quant_algo", "") != "mixed_precision") usual_ = read_algorithm(keys);
    for (const auto& layer : keys.object("quantized_layers").object()) {
      blaming(quote(layer.first), [&] {
        Keys own{layer.second};
        by_module_[layer.first] = read_algorithm(own);
        own.finish();
      });
    }
    // Scales for a cache in FP4 would be wrong for one in FP8.
    scales_cache = keys.word("kv_cache_quant_algo", "") == "fp8" ||
                   Keys{keys.object("kv_cache_scheme")}.get<int>("num_bits", 0) == 8;
    keys.pass_over(
        {"config_groups", "producer", "kv_cache_scheme"});  // the first lists inputs that are not rounded
  }

  bool skips(const std::string& module) const override {
    const auto names = formats::names_of(module);
    return !type_of(module) || std::ranges::any_of(plain_, [&](const std::string& glob) {
      return std::ranges::any_of(
          names, [&](const std::string& name) { return fnmatch(glob.c_str(), name.c_str(), 0) == 0; });
    });
  }

  StoredMatrix describe(const StoredModule& module) const override {
    const std::optional<WeightType> type = type_of(module.name);
    if (!type) fail("{} is quantised, and is not among the quantized_layers", quote(module.name));
    StoredMatrix matrix{module, element_of(*type).bits, 0};
    if (type == WeightType::nvfp4) {
      matrix.hold_fp4(module, *type, ".weight", ".weight_scale");
      matrix.global_scale = module / "weight_scale_2";
      matrix.passed_over = module / "input_scale";
    } else {
      matrix.hold_bytes(module, *type, "weight_scale", module.rows);
      matrix.rounding = {.dtype = DType::e4m3, .scale = 1, .on_cpu = false};
      matrix.input_scale = module / "input_scale";
    }
    return matrix;
  }

 private:
  /// Experts are listed by the module that has them all.
  std::optional<WeightType> type_of(const std::string& module) const {
    for (std::string name : formats::names_of(module)) {
      for (std::size_t end = name.size(); end != std::string::npos; end = name.rfind('.')) {
        name.resize(end);
        if (by_module_.contains(name)) return by_module_.at(name);
      }
    }
    return usual_;
  }

  std::vector<std::string> plain_;
  std::optional<WeightType> usual_;
  std::map<std::string, WeightType> by_module_;
};

}  // namespace

std::shared_ptr<const Scheme> formats::modelopt(Keys& keys) { return std::make_shared<ModelOpt>(keys); }

}  // namespace kjit::models
