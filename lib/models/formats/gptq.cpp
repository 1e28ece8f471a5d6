// GPTQ: `qweight` packs the inputs and `qzeros` the rows, and both have a column for each row.

#include <algorithm>
#include <cstdio>

#include "core/math.hpp"
#include "models/formats/scheme.hpp"

namespace kjit::models {
namespace {

struct Settings {
  static Settings read(Keys& keys, const Settings& usual) {
    const Settings own{keys.get<int>("bits", usual.bits),
                       formats::read_group_size(keys, usual.group_size == 0 ? -1 : usual.group_size),
                       keys.get<bool>("sym", usual.symmetric), keys.get<bool>("desc_act", usual.reordered)};
    if (own.bits != 4 && own.bits != 8) fail("bits: GPTQ is supported with 4 or 8, got {}", own.bits);
    for (const char* key : {"adapter", "rotation"}) keys.refuse(key);
    return own;
  }

  int bits = 4;
  int group_size = 128;
  bool symmetric = true;
  bool reordered = false;
};

/// gptqmodel takes 1 off each zero point by subtracting from the whole word, from its version 0.9 on.
bool lowers_whole_words(Keys& keys) {
  const Json* tools = keys.object("meta").find("quantizer");
  if (tools == nullptr) return false;
  return std::ranges::any_of(tools->is_array() ? tools->array() : Json::Array{*tools}, [](const Json& tool) {
    int major = 0;
    int minor = 0;
    return tool.is_string() &&
           std::sscanf(lowercase(tool.string()).c_str(), "gptqmodel:%4d.%4d", &major, &minor) == 2 &&
           std::pair{major, minor} >= std::pair{0, 9};
  });
}

class Gptq final : public Scheme {
 public:
  explicit Gptq(Keys& keys)
      : usual_{Settings::read(keys, {})}, packs_head_{keys.get<bool>("lm_head", false)} {
    const std::string newer_key = formats::one_of(keys, "format", {"gptq", "gptq_v2"});
    const std::string version = keys.find("checkpoint_format") != nullptr
                                    ? formats::one_of(keys, "checkpoint_format", {"gptq", "gptq_v2"})
                                    : newer_key;
    const bool by_word = lowers_whole_words(keys);
    if (version == "gptq")
      lowered_ = by_word ? StoredMatrix::Lowered::by_word : StoredMatrix::Lowered::by_field;
    formats::one_of(keys, "pack_dtype", {"int32", "torch.int32"});
    if (keys.get<bool>("is_marlin_format", false)) fail("is_marlin_format is not supported");
    for (const auto& rule : keys.object("dynamic").object())
      blaming("dynamic", [&] { add_rule(rule.first, rule.second); });
    // How it was made, and what runs it.
    keys.pass_over({"method",
                    "damp_percent",
                    "damp_auto_increment",
                    "true_sequential",
                    "static_groups",
                    "act_group_aware",
                    "model_name_or_path",
                    "model_file_base_name",
                    "dataset",
                    "tokenizer",
                    "batch_size",
                    "pad_token_id",
                    "model_seqlen",
                    "block_name_to_quantize",
                    "module_name_preceding_first_block",
                    "modules_in_block_to_quantize",
                    "cache_block_outputs",
                    "use_cuda_fp16",
                    "use_exllama",
                    "disable_exllama",
                    "exllama_config",
                    "max_input_length",
                    "backend",
                    "pack_impl"});
  }

  bool skips(const std::string& module) const override {
    return !settings_of(module) || (!packs_head_ && formats::is_head_or_listed(module));
  }

  StoredMatrix describe(const StoredModule& module) const override {
    const Settings settings = settings_of(module.name).value_or(usual_);
    const int bits = settings.bits;
    StoredMatrix matrix{module, bits, settings.group_size};
    matrix.words = {module / "qweight", "I32", {ceil_div(module.inputs, 32 / bits), module.rows}};
    matrix.values.fields = {bits, false, 32, 32LL * module.rows};
    matrix.scales = {module / "scales", "F16", {matrix.groups(), module.rows}};
    matrix.scales_by_group = matrix.rounds_weights = true;
    matrix.group_index = module / "g_idx";
    if (settings.reordered && matrix.group_size != 0 && module.files != nullptr &&
        module.find("g_idx") == nullptr)
      fail("the config has desc_act, and the tensor {} is missing", quote(matrix.group_index));
    if (settings.symmetric) {
      matrix.passed_over = module / "qzeros";  // some files have them in the other version's form
    } else {
      matrix.zeros = {module / "qzeros", "I32", {matrix.groups(), ceil_div(module.rows, 32 / bits)}};
      matrix.zero_fields = {bits, true, 32 * matrix.zeros->shape[1], 32};
      matrix.lowered = lowered_;
    }
    return matrix;
  }

 private:
  void add_rule(std::string_view pattern, const Json& changes) {
    const bool plain = pattern.starts_with("-:");
    if (plain || pattern.starts_with("+:")) pattern.remove_prefix(2);
    Keys keys{changes};
    rules_.emplace_back(formats::compile_pattern(pattern),
                        plain ? std::nullopt : std::optional{Settings::read(keys, usual_)});
  }

  std::optional<Settings> settings_of(const std::string& module) const {
    const auto rule = std::ranges::find_if(rules_, [&](const auto& each) { return each.first(module); });
    return rule == rules_.end() ? usual_ : rule->second;
  }

  Settings usual_;
  bool packs_head_;
  StoredMatrix::Lowered lowered_ = StoredMatrix::Lowered::no;
  std::vector<std::pair<formats::Pattern, std::optional<Settings>>> rules_;
};

}  // namespace

std::shared_ptr<const Scheme> formats::gptq(Keys& keys) { return std::make_shared<Gptq>(keys); }

}  // namespace kjit::models
