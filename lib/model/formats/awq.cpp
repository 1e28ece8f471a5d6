// AWQ's GEMM layout: `qweight` and `qzeros` both pack the rows, in a shuffled order.

#include "core/math.hpp"
#include "model/formats/scheme.hpp"

namespace kjit::models {
namespace {

class Awq final : public Scheme {
 public:
  explicit Awq(Keys& keys)
      : group_size_{formats::read_group_size(keys, 128)},
        plain_{formats::names_in(keys, "modules_to_not_convert")} {
    if (const int bits = keys.get<int>("bits", 4); bits != 4)
      fail("bits: AWQ is supported with 4, got {}", bits);
    if (!keys.get<bool>("zero_point", true)) fail("zero_point: false is not supported");
    for (const char* key : {"version", "format", "checkpoint_format"}) formats::one_of(keys, key, {"gemm"});
    if (keys.word("backend", "") == "llm-awq") fail("the backend llm-awq has a layout that is not supported");
    keys.refuse("dynamic");
    formats::pass_over_making(keys);
    keys.pass_over({"do_fuse", "fuse_max_seq_len", "modules_to_fuse", "sym", "lm_head"});  // the tensors say
    keys.pass_over_at({{"desc_act", false}, {"pack_dtype", "int32"}});
  }

  bool skips(const std::string& module) const override { return formats::is_head_or_listed(module, plain_); }

  StoredMatrix describe(const StoredModule& module) const override {
    const int words = ceil_div(module.rows, 8);
    StoredMatrix matrix{module, 4, group_size_};
    matrix.words = {module / "qweight", "I32", {module.inputs, words}};
    matrix.zeros = {module / "qzeros", "I32", {matrix.groups(), words}};
    matrix.values.fields = matrix.zero_fields = {4, true, 32LL * words, 32, true};
    matrix.scales = {module / "scales", "F16", {matrix.groups(), module.rows}};
    matrix.scales_by_group = matrix.rounds_weights = true;
    return matrix;
  }

 private:
  int group_size_;
  std::vector<std::string> plain_;
};

}  // namespace

std::shared_ptr<const Scheme> formats::awq(Keys& keys) { return std::make_shared<Awq>(keys); }

}  // namespace kjit::models
