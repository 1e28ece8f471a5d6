#include "ops/rotary/head_tiling.hpp"

#include "core/fail.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::ops {
namespace {

constexpr int max_chunks_per_thread = 8;
constexpr int max_warps = 8;

}  // namespace

void resolve_head_tuning(HeadTuning& tuning, const HeadShape& widest, int heads) {
  auto& [depth, warps] = tuning;
  depth = depth.value_or(std::clamp(4 / widest.chunks_per_lane(), 1, std::min(widest.tiles(heads, 1), 2)));
  warps = warps.value_or(4);
  require_range("tuning.heads_per_thread", *depth, 1, max_chunks_per_thread / widest.chunks_per_lane(),
                "a thread holds at most 128 bytes");
  require_range("tuning.warps", *warps, 1, max_warps);
}

std::vector<HeadTuning> head_tuning_candidates() {
  std::vector<HeadTuning> tunings;
  for (const int depth : {1, 2, 4, 8}) {
    for (const int warps : {2, 4, 8}) tunings.push_back({depth, warps});
  }
  return tunings;
}

LaunchConfig head_launch(const HeadTuning& tuning, std::int64_t tokens, int tiles_per_token) {
  if (tokens > std::int64_t{1} << 40) fail("{} tokens are more than one launch can take", tokens);
  return {.grid = ceil_div(tokens * tiles_per_token, *tuning.warps),
          .block = *tuning.warps * warp_size,
          .dependent = true};
}

}  // namespace kjit::ops
