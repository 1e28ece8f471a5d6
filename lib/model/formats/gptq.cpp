// GPTQ: `qweight` packs the inputs and `qzeros` the rows, and both have a column for each row.
// AutoRound writes the same tensors.

#include <algorithm>
#include <cstdio>

#include "core/math.hpp"
#include "model/formats/pattern.hpp"
#include "model/formats/scheme.hpp"

namespace kjit::models {
namespace {

struct Settings {
  static Settings read(Keys& keys, const Settings& usual) {
    const Settings own{keys.get<int>("bits", usual.bits),
                       formats::read_group_size(keys, usual.group_size == 0 ? -1 : usual.group_size),
                       keys.get<bool>("sym", usual.symmetric), keys.get<bool>("desc_act", usual.reordered)};
    if (own.bits != 4 && own.bits != 8) fail("bits: GPTQ is supported with 4 or 8, got {}", own.bits);
    for (const char* key : {"adapter", "rotation"}) keys.refuse(key);
    formats::pass_over_making(keys);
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

/// Modules whose settings are not the usual ones. With none, they stay plain.
struct Rule {
  Pattern pattern;
  std::optional<Settings> settings;
};

class Gptq final : public Scheme {
 public:
  struct Layout {
    Settings usual;
    StoredMatrix::Lowered lowered = StoredMatrix::Lowered::no;
    bool packs_head = false;
    std::map<std::string, std::optional<Settings>> named{};  // which come before the rules
    std::vector<Rule> rules{};                               // of which the first wins
  };

  explicit Gptq(Layout layout) : layout_{std::move(layout)} {}

  bool skips(const std::string& module) const override {
    return !settings_of(module) || (!layout_.packs_head && formats::is_head_or_listed(module));
  }

  StoredMatrix describe(const StoredModule& module) const override {
    const Settings settings = settings_of(module.name).value_or(layout_.usual);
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
      matrix.lowered = layout_.lowered;
    }
    return matrix;
  }

 private:
  std::optional<Settings> settings_of(const std::string& module) const {
    const std::vector<std::string> names = formats::names_of(module);
    for (const std::string& name : names) {
      if (const auto found = layout_.named.find(name); found != layout_.named.end()) return found->second;
    }
    for (const Rule& rule : layout_.rules) {
      if (std::ranges::any_of(names, [&](const std::string& name) { return rule.pattern.matches(name); }))
        return rule.settings;
    }
    return layout_.usual;
  }

  Layout layout_;
};

Rule dynamic_rule(std::string_view pattern, const Json& changes, const Settings& usual) {
  const bool plain = pattern.starts_with("-:");
  if (plain || pattern.starts_with("+:")) pattern.remove_prefix(2);
  if (plain) return {Pattern{pattern}, {}};
  Keys keys{changes};
  const Settings settings = Settings::read(keys, usual);
  keys.finish();
  return {Pattern{pattern}, settings};
}

/// AutoRound's settings for a module, where 16 bits leave it plain.
std::optional<Settings> read_extra(const Json& changes, const Settings& usual) {
  Keys keys{changes};
  if (keys.get<int>("bits", usual.bits) >= 16) return {};
  const Settings settings = Settings::read(keys, usual);
  keys.pass_over(
      {"act_group_size", "act_sym", "act_data_type", "act_dynamic"});  // with 16 bits they do nothing
  keys.finish();
  return settings;
}

}  // namespace

std::shared_ptr<const Scheme> formats::gptq(Keys& keys) {
  Gptq::Layout layout{.usual = Settings::read(keys, {}), .packs_head = keys.get<bool>("lm_head", false)};
  const std::string newer_key = one_of(keys, "format", {"gptq", "gptq_v2"});
  const std::string version = keys.find("checkpoint_format") != nullptr
                                  ? one_of(keys, "checkpoint_format", {"gptq", "gptq_v2"})
                                  : newer_key;
  if (version == "gptq")
    layout.lowered =
        lowers_whole_words(keys) ? StoredMatrix::Lowered::by_word : StoredMatrix::Lowered::by_field;
  one_of(keys, "pack_dtype", {"int32", "torch.int32"});
  if (keys.get<bool>("is_marlin_format", false)) fail("is_marlin_format is not supported");
  for (const auto& rule : keys.object("dynamic").object())
    blaming("dynamic", [&] { layout.rules.push_back(dynamic_rule(rule.first, rule.second, layout.usual)); });
  return std::make_shared<Gptq>(std::move(layout));
}

std::shared_ptr<const Scheme> formats::auto_round(Keys& keys) {
  Gptq::Layout layout{Settings::read(keys, {})};
  // Its first releases named the layout as a backend.
  const bool is_early = keys.find("packing_format") == nullptr && keys.word("backend", "auto") != "auto";
  const std::string packing =
      one_of(keys, is_early ? "backend" : "packing_format",
             {"auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2", "gptq:exllamav2",
              "auto_round", "auto_round:gptqmodel", "auto_round:exllamav2"});
  if (packing.find("gptq") != std::string::npos && !packing.ends_with("gptqmodel"))
    layout.lowered = StoredMatrix::Lowered::by_field;
  for (const auto& extra : keys.object("extra_config").object()) {
    blaming("extra_config", [&] {
      const auto& [name, changes] = extra;
      const std::optional<Settings> settings = layout.named[name] = read_extra(changes, layout.usual);
      layout.packs_head |= settings && name.ends_with("lm_head");
      if (!changes.object().empty()) layout.rules.push_back({Pattern{name, Pattern::anywhere}, settings});
    });
  }
  return std::make_shared<Gptq>(std::move(layout));
}

}  // namespace kjit::models
