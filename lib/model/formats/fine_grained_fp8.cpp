// The method `fp8`: bytes with a scale for each block of 128 x 128, or with one for all.

#include "model/formats/scheme.hpp"

namespace kjit::models {
namespace {

class Fp8 final : public Scheme {
 public:
  explicit Fp8(Keys& keys)
      : blocks_{keys.find("weight_block_size") != nullptr},
        fixed_inputs_{formats::one_of(keys, "activation_scheme", {"dynamic", "static"}) == "static"},
        plain_{formats::names_in(keys, "modules_to_not_convert")} {
    if (blocks_) formats::require_fp8_blocks(keys, "weight_block_size");
    formats::one_of(keys, "fmt", {"e4m3"});
    formats::one_of(keys, "scale_fmt", {"float", "ue8m0"});
    std::ranges::move(formats::names_in(keys, "ignored_layers"), std::back_inserter(plain_));
    scales_cache = keys.find("kv_cache_scheme") != nullptr;
    keys.pass_over({"dequantize", "modules_to_convert"});
    keys.pass_over_at({{"weight_per_tensor", !blocks_}, {"act_per_tensor", fixed_inputs_}});
  }

  bool skips(const std::string& module) const override { return formats::is_head_or_listed(module, plain_); }

  StoredMatrix describe(const StoredModule& module) const override {
    const auto either = [&](std::string_view usual, std::string_view other) {
      return module.find(other) != nullptr ? other : usual;
    };
    StoredMatrix matrix{module, 8, blocks_ ? formats::fp8_block : 0};
    matrix.hold_bytes(module, ops::WeightType::e4m3, either("weight_scale_inv", "weight_scale"),
                      blocks_ ? formats::fp8_block : module.rows);
    matrix.rounding = {
        .dtype = DType::e4m3, .group_size = fixed_inputs_ ? 0 : matrix.group_size, .on_cpu = false};
    if (fixed_inputs_) {
      matrix.rounding->scale = 1;
      matrix.input_scale = module / either("input_scale", "activation_scale");
    }
    return matrix;
  }

 private:
  bool blocks_;
  bool fixed_inputs_;
  std::vector<std::string> plain_;
};

}  // namespace

std::shared_ptr<const Scheme> formats::fine_grained_fp8(Keys& keys) { return std::make_shared<Fp8>(keys); }

}  // namespace kjit::models
