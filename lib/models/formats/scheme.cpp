#include "models/formats/scheme.hpp"

#include <algorithm>
#include <regex>

#include "core/json_file.hpp"

namespace kjit::models {

std::shared_ptr<const Scheme> parse_scheme(const Json& json, std::vector<std::string>& unused) {
  Keys keys{json};
  const std::string method =
      formats::one_of(keys, "quant_method", {"gptq", "awq", "compressed-tensors", "fp8", "kjit"});
  const auto read = method == "gptq"   ? formats::gptq
                    : method == "awq"  ? formats::awq
                    : method == "fp8"  ? formats::fine_grained_fp8
                    : method == "kjit" ? formats::own
                                       : formats::compressed_tensors;
  auto scheme = read(keys);
  for (const std::string& key : keys.unread()) unused.push_back(quote("quantization_config." + key));
  return scheme;
}

std::shared_ptr<const Scheme> read_scheme(const fs::path& folder, std::vector<std::string>& unused) {
  const auto parse = [&](const Json& json) { return parse_scheme(json, unused); };
  auto scheme =
      with_json_file(folder / "config.json", [&](const Json& config) -> std::shared_ptr<const Scheme> {
        constexpr std::string_view key = "quantization_config";
        Keys top{config};
        Keys nested{top.object("text_config")};
        const Json& found = top.object(key).object().empty() ? nested.object(key) : top.object(key);
        if (found.object().empty()) return nullptr;
        return blaming(key, [&] {
          if (found.find("quant_method") == nullptr) fail("quant_method is missing");
          return parse(found);
        });
      });
  const fs::path older = folder / "quantize_config.json";  // of AutoGPTQ
  std::error_code ignored;
  return scheme || !fs::exists(older, ignored) ? scheme : with_json_file(older, parse);
}

std::string formats::one_of(Keys& keys, std::string_view key,
                            std::initializer_list<std::string_view> served) {
  std::string word = keys.word(key, *served.begin());
  if (std::ranges::count(served, word) == 0)
    fail("the {} {} is not supported; these are: {}", key, quote(word), join(served));
  return word;
}

std::vector<std::string> formats::names_in(Keys& keys, std::string_view key) {
  std::vector<std::string> names;
  if (const Json* list = keys.find(key))
    blaming(key, [&] { std::ranges::transform(list->array(), std::back_inserter(names), &Json::string); });
  return names;
}

bool formats::is_head_or_listed(const std::string& module, std::span<const std::string> listed) {
  return module.ends_with("lm_head") || std::ranges::any_of(listed, [&](const std::string& part) {
           return module.find(part) != std::string::npos;
         });
}

int formats::read_group_size(Keys& keys, std::optional<int> usual) {
  const int size = keys.get<int>("group_size", usual);
  if (size < 1 && size != -1) fail("group_size: expected a positive size or -1, got {}", size);
  return std::max(size, 0);
}

void formats::require_fp8_blocks(Keys& keys, std::string_view key) {
  if (keys.find(key) != nullptr && *keys.find(key) == Json{"128x128"}) return;
  if (keys.get<std::vector<double>>(key) != std::vector<double>{fp8_block, fp8_block})
    fail("the {} {} is not supported; [128, 128] is", key, quote(keys.find(key)->dump()));
}

formats::Pattern formats::compile_pattern(std::string_view text) {
  constexpr std::size_t longest = 1024;
  if (text.size() > longest)
    fail("the pattern {} is longer than the limit of {} bytes", quote(text), longest);
  try {
    // Without backtracking, which a pattern could make take for ever.
    const std::regex pattern{
        text.begin(), text.end(),
        std::regex::ECMAScript | std::regex::nosubs | std::regex_constants::__polynomial};
    return [pattern](const std::string& name) {
      return std::regex_search(name, pattern, std::regex_constants::match_continuous);
    };
  } catch (const std::regex_error& error) {
    fail("the pattern {} is not supported: {}", quote(text), error.what());
  }
}

}  // namespace kjit::models
