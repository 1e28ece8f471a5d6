// The method `mxfp4`, of gpt-oss: all of a layer's experts in one tensor of codes, and one of scales.

#include "model/formats/scheme.hpp"

namespace kjit::models {
namespace {

class Mxfp4 final : public Scheme {
 public:
  explicit Mxfp4(Keys& keys) { keys.pass_over({"modules_to_not_convert", "dequantize"}); }

  bool skips(const std::string& module) const override {
    return module.find(".experts.") == std::string::npos;
  }

  StoredMatrix describe(const StoredModule& module) const override {
    StoredMatrix matrix{module, 4, 0};
    matrix.hold_fp4(module, ops::WeightType::mxfp4, "_blocks", "_scales");
    matrix.scales.shape = {module.stack, module.rows / module.stack, matrix.groups()};
    matrix.words.shape = {module.stack, module.rows / module.stack, matrix.groups(), matrix.group_size / 2};
    return matrix;
  }
};

}  // namespace

std::shared_ptr<const Scheme> formats::mxfp4(Keys& keys) { return std::make_shared<Mxfp4>(keys); }

}  // namespace kjit::models
