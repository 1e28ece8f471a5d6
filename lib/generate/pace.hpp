#pragma once

#include "generate/pass_cost.hpp"

namespace kjit::models {

/// Chunked prefill's size. A step that decodes waits on memory, so some tokens of a prompt cost it little,
/// and many would stall its streams.
class Pace {
 public:
  Pace(const ModelConfig& config, DType cache_dtype) : cost_{config, cache_dtype} {}

  struct Load {
    int streams;           // that decode
    int prompts;           // that are under way, or could begin
    std::int64_t backlog;  // of their tokens
    std::uint64_t oldest;  // and the numbers of their tasks
    std::uint64_t newest;
  };

  /// The most for the next step. A burst, in which more wait for a first token than for a next one, goes at
  /// full speed to its end.
  int step_tokens(const Load& load) {
    constexpr double short_step = 6e3;  // microseconds of products
    constexpr double long_step = 28e3;
    constexpr int steps_for_backlog = 3;
    constexpr int tile_rows = 128;
    if (load.prompts > load.streams) last_of_burst_ = load.newest;
    if (load.oldest <= last_of_burst_) return INT32_MAX;
    const double least = std::max(cost_.tokens_in(short_step), 1.2 * cost_.ridge());
    const double most = std::max(cost_.tokens_in(long_step), 2 * least);
    const double wanted = std::clamp(static_cast<double>(load.backlog) / steps_for_backlog, least, most);
    return round_up(load.streams + static_cast<int>(std::min<double>(wanted, max_model_positions)),
                    tile_rows);
  }

  /// More streams than so many make no token cheaper.
  bool is_saturated(int streams) const { return streams >= cost_.ridge(); }

 private:
  PassCost cost_;
  std::uint64_t last_of_burst_ = 0;
};

}  // namespace kjit::models
