#include "models/config.hpp"

#include "core/fail.hpp"
#include "core/json_file.hpp"
#include "models/families/table.hpp"
#include "models/generation.hpp"

namespace kjit::models {
namespace {

/// A layer's norms and projections come before its other weights.
struct LayerWeights {
  void operator()(const Norm& step) { first.push_back(step.weight); }
  void operator()(const PostNorm& step) { first.push_back(step.norm.weight); }
  void operator()(const Projection& step) { first.insert(first.end(), {step.weight, step.bias}); }
  void operator()(const Attention& step) { last.insert(last.end(), {step.query_norm.weight, step.key_norm}); }
  void operator()(const Delta& step) {
    last.insert(last.end(), {step.taps, step.a_log, step.dt_bias, step.output_norm.weight});
  }

  std::vector<Weight> first;
  std::vector<Weight> last;
};

}  // namespace

ModelConfig ModelConfig::load(const fs::path& folder) {
  ModelConfig config = with_json_file(folder / "config.json", describe_model);
  config.end_tokens = read_end_tokens(folder);
  return config;
}

void ModelConfig::tie(bool tied) {
  Source own = *lookup.table;
  own.parts[0].name = "lm_head.weight";
  head.weight = tied ? lookup.table : std::make_shared<Source>(std::move(own));
}

std::vector<Weight> ModelConfig::weights() const {
  std::vector<Weight> all{lookup.table, head.norm.weight, is_tied() ? nullptr : head.weight};
  for (const Layer& layer : layers) {
    LayerWeights found;
    for (const Step& step : layer) std::visit(found, step);
    all.insert(all.end(), found.first.begin(), found.first.end());
    all.insert(all.end(), found.last.begin(), found.last.end());
  }
  std::erase(all, nullptr);
  return all;
}

std::vector<Reach> ModelConfig::reaches(int length) const {
  return reach_of(length) == Reach::far ? std::vector{Reach::near, Reach::far} : std::vector{Reach::near};
}

void ModelConfig::require_tokens(std::span<const int> tokens) const {
  if (tokens.empty()) fail("the prompt is empty");
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= vocabulary)
      fail("the token id {}, at index {}, is out of range: the vocabulary has 0 to {}", tokens[i], i,
           vocabulary - 1);
  }
}

}  // namespace kjit::models
