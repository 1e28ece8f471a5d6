// Calibration's tokens, in batches that a block takes in one pass.
#pragma once

#include "model/config.hpp"

namespace kjit::quant {

struct Samples {
  static constexpr int batch_tokens = 16384;
  static constexpr int batch_sequences = 64;
  static constexpr int most_tokens = 1 << 24;

  struct Batch {
    std::int64_t first;  // of all the tokens
    int tokens = 0;
    std::vector<std::span<const int>> sequences{};
  };

  /// The sequences must outlive it. It warns if they are few. Ranks take turns at calibration's, and each has
  /// all that are held out.
  Samples(const models::ModelConfig& config, const std::vector<std::vector<int>>& sequences, int rank = 0,
          int ranks = 1);

  std::int64_t tokens = 0;
  std::int64_t calibration_tokens = 0;  // which come first
  std::int64_t all_ranks_tokens = 0;    // of calibration
  int longest = 0;
  std::vector<Batch> calibration;
  std::vector<Batch> held_out;
  std::vector<Batch> all;
};

}  // namespace kjit::quant
