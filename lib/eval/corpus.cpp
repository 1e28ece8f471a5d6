#include "eval/corpus.hpp"

#include "core/json_file.hpp"
#include "model/families/config_keys.hpp"

namespace kjit::models {
namespace {

constexpr const char* format = "kjit-corpus";
constexpr int version = 1;

std::string text_of(const Json& object, std::string_view key) {
  const Json* found = Keys{object}.find(key);
  return found == nullptr ? "" : blaming(key, [&] { return found->string(); });
}

std::vector<int> integers_of(const Json& object, std::string_view key) {
  const Json& list = object.at(key);
  std::vector<int> values;
  blaming(key, [&] {
    for (const Json& value : list.array()) ops::read_field(value, values.emplace_back());
  });
  return values;
}

CorpusItem item_from(const Json& json) {
  CorpusItem item{json.at("id"), text_of(json, "prompt"), integers_of(json, "prompt_token_ids"),
                  integers_of(json, "generated_token_ids")};
  if (item.generated.empty()) fail("generated_token_ids is empty");
  return item;
}

std::vector<TopLogits> steps_from(const Json& list, std::size_t count) {
  std::vector<TopLogits> steps;
  for (const Json& step : list.array()) {
    TopLogits& top = steps.emplace_back(TopLogits{integers_of(step, "token_ids")});
    for (const Json& logit : step.at("logits").array())
      top.logits.push_back(static_cast<float>(logit.number()));
    if (top.tokens.empty() || top.tokens.size() != top.logits.size())
      fail("step {} has {} token_ids and {} logits", steps.size() - 1, top.tokens.size(), top.logits.size());
  }
  if (steps.size() != count)
    fail("expected one for each of {} generated tokens, got {}", count, steps.size());
  return steps;
}

template <class T>
Json list_of(const std::vector<T>& values) {
  return Json::Array(values.begin(), values.end());
}

Json to_json(const CorpusItem& item) {
  Json::Array steps;
  for (const TopLogits& top : item.steps)
    steps.emplace_back(Json::Object{{"token_ids", list_of(top.tokens)}, {"logits", list_of(top.logits)}});
  return Json::Object{{"id", item.id},
                      {"prompt", item.prompt},
                      {"prompt_token_ids", list_of(item.prompt_tokens)},
                      {"generated_token_ids", list_of(item.generated)},
                      {"top_logits", steps}};
}

}  // namespace

Corpus Corpus::from_json(const Json& json) {
  // In a file that is not marked as ours, keys beyond the basic ones may mean anything.
  const Json* mark = json.find("format");
  const bool ours = mark != nullptr && *mark == Json{format};
  Corpus corpus{text_of(json, "git_sha"), text_of(json, "gpu")};
  if (ours) {
    if (const std::int64_t found = json.at("version").integer(); found > version)
      fail("it has format version {}, and this kjit reads up to {}; update kjit", found, version);
    corpus.source = text_of(json, "source");
    corpus.versions = json.at("versions");
    corpus.model_hash = text_of(json, "model_hash");
    corpus.bound = blaming("logit_bound", [&] { return json.at("logit_bound").number(); });
    ops::require_not_negative("logit_bound", *corpus.bound);
  }
  for (const Json& entry : json.at("items").array()) {
    blaming(fmt::format("item {}", corpus.items.size()), [&] {
      CorpusItem& item = corpus.items.emplace_back(item_from(entry));
      if (ours)
        item.steps =
            blaming("top_logits", [&] { return steps_from(entry.at("top_logits"), item.generated.size()); });
    });
  }
  blaming("n_gen", [&] { ops::read_field(json.at("n_gen"), corpus.most_generated); });
  if (corpus.items.empty()) fail("it has no items");
  if (const std::int64_t count = json.at("n_prompts").integer(); count != std::ssize(corpus.items))
    fail("n_prompts is {}, but it has {} items", count, corpus.items.size());
  return corpus;
}

Corpus Corpus::load(const fs::path& path) { return with_json_file(path, from_json); }

void Corpus::save(const fs::path& path) const {
  Json::Array entries;
  for (const CorpusItem& item : items) entries.push_back(to_json(item));
  const Json json = Json::Object{{"format", format},         {"version", version},
                                 {"git_sha", git_sha},       {"gpu", gpu},
                                 {"source", source},         {"versions", versions},
                                 {"model_hash", model_hash}, {"n_prompts", items.size()},
                                 {"n_gen", most_generated},  {"logit_bound", bound.value()},
                                 {"items", entries}};
  write_file_atomically(path, json.dump() + '\n');
}

}  // namespace kjit::models
