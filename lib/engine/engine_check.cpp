#include "engine/engine_check.hpp"

#include <cmath>
#include <numeric>

#include "engine/model_state.hpp"

namespace kjit::models {
namespace {

constexpr int prompt_tokens = 21;
constexpr int least_rows = 5;

/// Of the logits' spread. Rounding gives a tenth of this, and a wrong kernel several times as much.
constexpr double most_difference = 0.25;

/// The median over some rows, since a near tie among experts may change any one of them.
double difference_between_engines(const Runner& runner, const MegakernelShape& shape) {
  CacheExtras extras;
  extras.taps = shape.taps;
  detail::CacheState cache{detail::Access::make<Model>(runner.model),
                           {.sequences = 1,
                            .max_context = std::min<int>(page_tokens, runner.config.max_positions),
                            .dtype = shape.cache_dtype,
                            .chunk = page_tokens,
                            .max_blocks = shape.blocks},
                           extras};
  cache.runner.trusts_megakernel = true;
  const std::vector<float> expected = probe_logits(cache, DecoderEngine::composed, shape.width);
  const std::vector<float> found = probe_logits(cache, DecoderEngine::megakernel, shape.width);
  std::vector<double> rows;
  const std::size_t width = runner.config.vocabulary;
  for (std::size_t first = 0; first < found.size(); first += width)
    rows.push_back(relative_difference(std::span{found}.subspan(first, width),
                                       std::span{expected}.subspan(first, width)));
  std::ranges::sort(rows);
  return rows[rows.size() / 2];
}

}  // namespace

std::vector<float> probe_logits(detail::CacheState& cache, DecoderEngine engine, int width) {
  std::vector<int> tokens(prompt_tokens + round_up(least_rows, width));
  for (int i = 0; i < std::ssize(tokens); ++i) tokens[i] = (1000 + 37 * i) % cache.config.vocabulary;
  const SequenceId sequence = cache.blocks.add();
  cache.forward(std::array{Feed{sequence, std::span{tokens}.first(prompt_tokens)}}, DecoderEngine::composed);
  std::vector<float> all;
  for (std::size_t first = prompt_tokens; first < tokens.size(); first += width) {
    cache.forward(std::array{Feed{sequence, std::span{tokens}.subspan(first, width), width}}, engine);
    std::ranges::copy(cache.host_logits(), std::back_inserter(all));
  }
  cache.blocks.remove(sequence);
  return all;
}

double relative_difference(std::span<const float> found, std::span<const float> expected) {
  const double mean =
      std::reduce(expected.begin(), expected.end(), 0.0) / static_cast<double>(expected.size());
  double squares = 0;
  double spread = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    squares += std::pow(found[i] - expected[i], 2);
    spread += std::pow(expected[i] - mean, 2);
  }
  return !std::isfinite(mean) || squares == 0 ? 0
         : std::isnan(squares)                ? HUGE_VAL
                                              : std::sqrt(squares / spread);
}

std::optional<std::string> EngineChecks::doubt(const Runner& runner, int tokens) {
  const CacheLayout& layout = runner.gpu->layout;
  const MegakernelShape shape{runner.max_blocks, megakernel_width(tokens), Reach::near, false, layout.taps,
                              layout.dtype};
  const std::scoped_lock lock{mutex_};
  if (const auto known = doubts_.find(shape); known != doubts_.end()) return known->second;
  std::string finding;
  try {
    const double difference = difference_between_engines(runner, shape);
    if (difference <= most_difference) return doubts_[shape];
    finding =
        fmt::format("its logits differ from the composed engine's by {:.2f} of their spread", difference);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    finding = error.what();
  }
  return doubts_[shape] = fmt::format(
             "it is WRONG on this {}, for passes of {}: {}. Please send us the report of `kjit doctor --gpu`",
             runner.gpu->weights.context().device().name, shape.width, finding);
}

}  // namespace kjit::models
