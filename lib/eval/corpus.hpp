// What a model once made of some prompts. docs/formats.md describes the file.
#pragma once

#include <optional>
#include <vector>

#include "core/files.hpp"
#include "core/json.hpp"

namespace kjit::models {

/// The highest first.
struct TopLogits {
  static constexpr int kept = 8;

  std::vector<int> tokens;
  std::vector<float> logits;
};

struct CorpusItem {
  Json id;
  std::string prompt;
  std::vector<int> prompt_tokens;
  std::vector<int> generated{};
  std::vector<TopLogits> steps{};  // one for each generated token, or none
};

struct Corpus {
  static Corpus from_json(const Json& json);
  static Corpus load(const fs::path& path);
  void save(const fs::path& path) const;

  std::string git_sha{};
  std::string gpu{};
  std::string source{};  // what ran the model
  Json versions{};
  std::string model_hash{};
  int most_generated = 32;
  std::optional<double> bound{};  // E
  std::vector<CorpusItem> items{};
};

inline constexpr int max_prompt_tokens = 480;

/// Fifty, without their tokens. The longest are meant to be cut.
std::vector<CorpusItem> fixed_prompts();

}  // namespace kjit::models
