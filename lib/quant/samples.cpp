#include "quant/samples.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/log.hpp"

namespace kjit::quant {
namespace {

constexpr int least_tokens = 64;
constexpr int advised_tokens_an_input = 8;

void warn_if_few(const models::ModelConfig& config, std::int64_t tokens) {
  int widest = 0;
  for (const models::Projection* step : config.ops_of<models::Projection>())
    widest = std::max(widest, step->inputs);
  if (tokens >= std::int64_t{advised_tokens_an_input} * widest) return;
  log::warn(
      "there is too little calibration text: {} tokens for layers of {} inputs, which should have {} or "
      "more. The result may fit this text and no other",
      tokens, widest, advised_tokens_an_input * widest);
}

}  // namespace

Samples::Samples(const models::ModelConfig& config, const std::vector<std::vector<int>>& sequences, int rank,
                 int ranks) {
  const int most = std::min(config.max_positions, batch_tokens);
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    blaming(fmt::format("calibration: sequence {}", i), [&] {
      config.require_tokens(sequences[i]);
      if (std::ssize(sequences[i]) > most)
        fail("expected at most {} tokens, got {}", most, sequences[i].size());
    });
    tokens += std::ssize(sequences[i]);
    longest = std::max(longest, static_cast<int>(sequences[i].size()));
  }
  if (tokens < least_tokens || tokens > most_tokens)
    fail("calibration: expected {} to {} tokens, got {}", least_tokens, most_tokens, tokens);
  all_ranks_tokens = tokens - std::min<std::int64_t>(tokens / 16, batch_tokens);
  if (rank == 0) warn_if_few(config, all_ranks_tokens);

  std::int64_t next = 0;
  const auto add = [&](std::span<const int> sequence, std::vector<Batch>& batches) {
    if (sequence.empty()) return;
    if (batches.empty() || batches.back().tokens + sequence.size() > batch_tokens ||
        batches.back().sequences.size() == batch_sequences ||
        config.reach_of(std::ssize(sequence)) != config.reach_of(std::ssize(batches.back().sequences[0])))
      batches.push_back({next});
    batches.back().tokens += static_cast<int>(sequence.size());
    batches.back().sequences.push_back(sequence);
    next += std::ssize(sequence);
  };
  std::int64_t left = all_ranks_tokens;
  for (int turn = 0; const std::span<const int> sequence : sequences) {
    const std::int64_t before = std::min(left, std::ssize(sequence));
    left -= before;
    if (turn++ % ranks == rank) add(sequence.first(before), calibration);
    if (held_out.empty()) calibration_tokens = next;
    add(sequence.subspan(before), held_out);
  }
  tokens = next;
  all = calibration;
  all.insert(all.end(), held_out.begin(), held_out.end());
}

}  // namespace kjit::quant
