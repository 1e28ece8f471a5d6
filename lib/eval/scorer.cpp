#include "eval/scorer.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/parallel.hpp"
#include "engine/composed/plan.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tokens/sample.hpp"

namespace kjit::models {
namespace {

// So many rows of logits exist at once.
constexpr int gpu_rows = 1024;
constexpr int cpu_rows = 128;

}  // namespace

Scorer::Scorer(const Model& model, const std::optional<Model>& against, int window, std::vector<int> start)
    : window_(window), start_size_{start.size()}, tokens_{std::move(start)} {
  ops::require_range("window", window, std::max<std::int64_t>(std::ssize(tokens_), 1) + 1,
                     max_model_positions);
  if (against && against->vocabulary() != model.vocabulary())
    fail("the models' vocabularies differ: {} and {} tokens", model.vocabulary(), against->vocabulary());
  const CacheOptions options{.sequences = 1, .max_context = window, .chunk = gpu_rows};
  readers_.push_back({Cache{model, options}});
  if (against) readers_.push_back({Cache{*against, options}});
  if (const DeviceBuffers* gpu = readers_[0].state.runner.gpu)
    score_rows_ = gpu->weights.compiler.compile(logits_program(gpu->config)).kernel("score_rows");
}

void Scorer::add(std::span<const int> tokens) {
  for (const int token : tokens) {
    tokens_.push_back(token);
    if (tokens_.size() == window_) score_window();
  }
}

Scores Scorer::finish() {
  if (tokens_.size() > start_size_) score_window();
  for (const Reader& reader : readers_) reader.state.runner.require_sound();
  const Scores sums = std::exchange(sums_, {});
  if (sums.tokens == 0) fail("the text has no token to predict");
  const auto count = static_cast<double>(sums.tokens);
  return {sums.tokens, std::exp(sums.perplexity / count), std::max(sums.divergence / count, 0.0),
          sums.same_top / count};
}

void Scorer::score_window() {
  for (Reader& reader : readers_) {
    reader.state.config.require_tokens(tokens_);
    reader.cache.truncate(reader.sequence, 0);
    reader.state.blocks.expect(reader.sequence, static_cast<int>(tokens_.size()));
  }
  for (std::size_t fed = 0; fed + 1 < tokens_.size();) {
    check_interrupt();
    const auto piece = std::span{tokens_}.subspan(
        fed, std::min<std::size_t>(score_rows_ ? gpu_rows : cpu_rows, tokens_.size() - 1 - fed));
    for (Reader& reader : readers_)
      reader.state.forward(std::array{Feed{reader.sequence, piece, static_cast<int>(piece.size())}},
                           DecoderEngine::composed);
    const auto next = std::span{tokens_}.subspan(fed + 1, piece.size());
    for (const device::RowScore& row : score_rows_ ? score_on_gpu(next) : score_on_cpu(next)) {
      if (++fed < start_size_) continue;
      if (!std::isfinite(row.log_prob) || !std::isfinite(row.divergence))
        fail<Error>("the logits after {} predicted tokens are not finite, as from a weight that is not",
                    sums_.tokens);
      sums_ = {sums_.tokens + 1, sums_.perplexity - row.log_prob, sums_.divergence + row.divergence,
               sums_.same_top + row.same_top};
    }
  }
  tokens_.resize(start_size_);
}

std::vector<device::RowScore> Scorer::score_on_gpu(std::span<const int> next_tokens) const {
  const Arena& arena = readers_[0].state.runner.gpu->arena;
  auto tokens = arena.context.pool().allocate<int>(arena.stream, {next_tokens.size()});
  auto scores = arena.context.pool().allocate<device::RowScore>(arena.stream, tokens.shape());
  tokens.upload(arena.stream, next_tokens);
  if (readers_.size() > 1) readers_[1].cache.stream().synchronize();
  score_rows_->launch(arena.stream, {.grid = tokens.size(), .block = device::score_threads},
                      readers_[0].state.logits.data, readers_.back().state.logits.data, tokens.data(),
                      scores.data());
  return scores.to_host(arena.stream);
}

std::vector<device::RowScore> Scorer::score_on_cpu(std::span<const int> next_tokens) const {
  std::vector<device::RowScore> scores(next_tokens.size());
  parallel_for(scores.size(), [&](std::size_t row) {
    const auto row_of = [&](const Reader& reader) {
      const ConstTensorView& all = reader.state.logits;
      return std::span{static_cast<const float*>(all.data) + row * all.strides[0],
                       static_cast<std::size_t>(all.shape[1])};
    };
    const std::span logits = row_of(readers_[0]);
    const ops::LogProbs own{logits};
    const ops::LogProbs other{row_of(readers_.back())};
    double divergence = std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); }) ? NAN : 0;
    for (int token = 0; readers_.size() > 1 && token < std::ssize(logits); ++token) {
      if (const double share = std::exp(other.of(token)); share != 0)
        divergence += share * (other.of(token) - own.of(token));
    }
    scores[row] = {static_cast<float>(own.of(next_tokens[row])), static_cast<float>(divergence),
                   own.likeliest(1) == other.likeliest(1)};
  });
  return scores;
}

}  // namespace kjit::models
