#include "serving/row_drawer.hpp"

#include <algorithm>

namespace kjit::serving {
namespace {

class ReferenceDrawer final : public RowDrawer {
 public:
  explicit ReferenceDrawer(int vocabulary) : RowDrawer{vocabulary} {}

  void start(const ConstTensorView& logits, const Tasks& rows) override {
    tokens_.assign(rows.size(), 0);
    log_probs_.assign(rows.size(), {});
    for (std::size_t row = 0; row < rows.size(); ++row) {
      Task& task = *rows[row];
      if (task.has_ended()) continue;
      const std::span own{static_cast<const float*>(logits.data) + row * logits.strides[0],
                          static_cast<std::size_t>(vocabulary_)};
      tokens_[row] = task.draw.choose(adjusted(own, task), std::ssize(task.tokens), 0);
      if (task.log_probs) log_probs_[row] = score(ops::LogProbs{own}, tokens_[row], *task.log_probs);
    }
  }

  std::span<const int> wait() override { return tokens_; }
  TokenLogProbs log_probs(int row, int /*count*/) const override { return log_probs_[row]; }

  void supply(models::Pass& pass) override {
    static constexpr int any_token = 0;  // for a task that is about to fail
    for (models::Piece& piece : pass.pieces) {
      if (piece.tokens == nullptr)
        piece.tokens = tokens_[piece.drawn_row] == ops::no_token ? &any_token : &tokens_[piece.drawn_row];
    }
  }

 private:
  std::vector<float> adjusted(std::span<const float> raw, Task& task) {
    std::vector<int> counts(vocabulary_);
    for (const int token : std::span{task.tokens}.first(task.prompt_size)) counts[token] = -1;
    for (const int token : task.generated()) counts[token] = std::max(counts[token], 0) + 1;
    const bool masked = ask_for_mask(task);
    std::vector<float> logits(vocabulary_, -HUGE_VALF);
    for (int token = 0; token < vocabulary_; ++token) {
      if (!masked || (mask_[token / 32] >> token % 32 & 1U) != 0)
        logits[token] = task.penalties.applied(raw[token], counts[token]);
    }
    return logits;
  }

  static TokenLogProbs score(const ops::LogProbs& all, int token, int count) {
    TokenLogProbs scores{static_cast<float>(all.of(token))};
    for (const int other : all.likeliest(count)) {
      if (other != ops::no_token) scores.likeliest.emplace_back(other, all.of(other));
    }
    return scores;
  }

  std::vector<int> tokens_;
  std::vector<TokenLogProbs> log_probs_;
};

}  // namespace

std::unique_ptr<RowDrawer> RowDrawer::of(detail::CacheState& cache) {
  if (cache.gpu != nullptr) return gpu_drawer(*cache.gpu);
  return std::make_unique<ReferenceDrawer>(cache.model->config.vocabulary);
}

bool RowDrawer::ask_for_mask(Task& task) {
  if (!task.mask || task.has_ended()) return false;
  std::ranges::fill(mask_, ~0U);
  try {
    task.mask(task.generated().empty() ? std::nullopt : std::optional{task.tokens.back()}, mask_);
  } catch (...) {
    task.error = std::current_exception();
  }
  return !task.error;
}

}  // namespace kjit::serving
