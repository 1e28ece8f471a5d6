// How well a model predicts a text, in windows that each start from an empty context.
#pragma once

#include "engine/model_state.hpp"
#include "kernels_src/models/row_score.h"

namespace kjit::models {

struct Scores {
  std::int64_t tokens = 0;  // that were predicted
  double perplexity = 0;

  // Against the other model, for each token.
  double divergence = 0;  // KL, in nats
  double same_top = 0;
};

class Scorer {
 public:
  /// Each window begins with the `start` tokens, which are not predicted. Both models must run in one place.
  Scorer(const Model& model, const std::optional<Model>& against, int window, std::vector<int> start);
  Scorer(const Scorer&) = delete;
  Scorer& operator=(const Scorer&) = delete;

  /// More of the text. It keeps no more than a window.
  void add(std::span<const int> tokens);

  /// Of all the text since the last call.
  Scores finish();

 private:
  struct Reader {
    Cache cache;
    detail::CacheState& state = cache_state(cache);
    SequenceId sequence = cache.add();
  };

  void score_window();
  std::vector<device::RowScore> score_on_gpu(std::span<const int> next_tokens) const;
  std::vector<device::RowScore> score_on_cpu(std::span<const int> next_tokens) const;

  std::size_t window_;
  std::size_t start_size_;
  std::vector<int> tokens_;
  std::vector<Reader> readers_;
  std::optional<Kernel> score_rows_;
  Scores sums_;  // with the logarithm of the perplexity
};

}  // namespace kjit::models
