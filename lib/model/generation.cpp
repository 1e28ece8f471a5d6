#include "model/generation.hpp"

#include <algorithm>

#include <kjit/models/decoder.hpp>

#include "core/json_file.hpp"
#include "model/families/config_keys.hpp"

namespace kjit::models {
namespace {

constexpr std::uint64_t max_tokenizer_bytes = 256U << 20U;

/// Says whether it was.
bool if_present(const fs::path& file, const std::function<void(const Json&)>& use) {
  std::error_code ignored;
  if (!fs::exists(file, ignored)) return false;
  with_json_file(file, use);
  return true;
}

void add_end_tokens(const Json& settings, std::vector<int>& tokens) {
  Keys keys{settings};
  if (const Json* nested = keys.find("text_config")) add_end_tokens(*nested, tokens);
  const Json* given = keys.find("eos_token_id");
  if (given == nullptr) return;
  for (const Json& id : given->is_array() ? given->array() : Json::Array{*given})
    blaming("eos_token_id", [&] { ops::read_field(id, tokens.emplace_back()); });
}

/// The token that ends a turn of chat may be named by the tokenizer alone, which has had several layouts.
std::optional<int> tokenizers_end_token(const fs::path& folder) {
  Json text;
  std::optional<int> id;
  const auto read_text = [&](const Json& settings) {
    if (const Json* end = Keys{settings}.find("eos_token"))
      text = end->is_string() ? *end : end->at("content");
  };
  bool has_table = false;
  if_present(folder / "tokenizer_config.json", [&](const Json& settings) {
    read_text(settings);
    const Json* table = Keys{settings}.find("added_tokens_decoder");
    has_table = table != nullptr;
    if (!has_table) return;
    for (const auto& [number, token] : table->object()) {
      if (token.at("content") == text) id = static_cast<int>(parse_count(number));
    }
  });
  if (!has_table || text.is_null()) if_present(folder / "special_tokens_map.json", read_text);
  if (id || text.is_null()) return id;

  if_present(folder / "added_tokens.json",
             [&](const Json& ids) { id = Keys{ids}.maybe<int>(text.string()); });
  const fs::path tokenizer = folder / "tokenizer.json";
  const auto whole = read_file_if_present(tokenizer, max_tokenizer_bytes);
  if (!whole) return id;
  blaming(quote(tokenizer.native()), [&] {
    const Json added = Json::parse_member(*whole, "added_tokens");
    for (const Json& token : added.is_null() ? Json::Array{} : added.array()) {
      if (token.at("content") == text) ops::read_field(token.at("id"), id);
    }
  });
  return id;
}

}  // namespace

std::vector<int> read_end_tokens(const fs::path& folder) {
  std::vector<int> tokens;
  for (const char* name : {"config.json", "generation_config.json"})
    if_present(folder / name, [&](const Json& settings) { add_end_tokens(settings, tokens); });
  if (const std::optional<int> end = tokenizers_end_token(folder)) tokens.push_back(*end);
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

SamplingDefaults SamplingDefaults::load(const fs::path& folder) {
  SamplingDefaults defaults;
  if_present(folder / "generation_config.json", [&](const Json& settings) {
    Keys keys{settings};
    defaults = {keys.get<bool>("do_sample", false), {}, keys.maybe<int>("max_new_tokens")};
    const GenerateOptions usual;
    for_each_sampling_option(
        [&]<class T>(const char* name, const char* /*help*/, const T& /*member*/) {
          if (const std::optional<T> value = keys.maybe<T>(name)) defaults.options[name] = *value;
        },
        usual);
    keys.pass_over({"bos_token_id", "eos_token_id", "pad_token_id", "max_length", "use_cache",
                    "cache_implementation", "output_attentions", "output_hidden_states",
                    "transformers_version", "_from_model_config"});
    keys.pass_over_at({{"num_beams", 1}});
    defaults.unserved = keys.unread();
  });
  return defaults;
}

SamplingOptions SamplingDefaults::as_transformers() const {
  SamplingOptions all = options;
  all.insert({{"temperature", 1}, {"top_k", 50}, {"top_p", 1}});
  return all;
}

}  // namespace kjit::models
