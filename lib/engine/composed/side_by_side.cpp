#include "engine/composed/side_by_side.hpp"

#include <algorithm>
#include <cmath>

#include "kv_cache/shared_keys.hpp"
#include "ops/attention/decode_attention.hpp"
#include "ops/attention/prefill_attention.hpp"
#include "ops/op_state.hpp"

namespace kjit::models {
namespace {

// Fitted to an H100, in microseconds and bytes.
constexpr double bandwidth = 3e6;
constexpr double bandwidth_of_block = 36e3;
constexpr double kernels_in_turn = 9;
constexpr double unevenness = 1.3;  // of a few blocks' shares

/// What one multiprocessor would take over some tokens that see about so many keys.
double prefill_microseconds(const Attention& step, int tokens, double keys, bool is_narrow) {
  const int rows = tokens * step.query_heads / step.kv_heads;
  const double tile = (rows <= 64 ? 1.2 : 1.8) * (is_narrow ? 1.8 : 1) * step.head_dim / 128;
  return step.kv_heads * ceil_div(rows, 128) * (3 + std::ceil(keys / 128) * tile);
}

}  // namespace

int multiprocessors_aside(const Pass& pass, const Attention& step, const CacheLayout& layout,
                          int multiprocessors) {
  const std::span singles = std::span{pass.pieces}.first(pass.singles());
  const DType dtype = step.cache_format.dtype(layout.dtype);
  double keys = 0;
  double work = 0;
  for (const Piece& piece : singles) keys += piece.end();
  for (const Piece& piece : std::span{pass.pieces}.subspan(singles.size()))
    work += prefill_microseconds(step, piece.count, piece.position + piece.count / 2.0,
                                 dtype == DType::e4m3 && piece.count < 64);
  for (const SharedKeys& run : pass.shared) {
    keys -= 1.0 * std::clamp<int>(std::ssize(singles) - run.first, 0, run.count) * run.pages * page_tokens;
    if (singles.size() == pass.pieces.size())
      work += prefill_microseconds(step, run.count, run.pages * page_tokens, dtype == DType::e4m3);
  }
  if (singles.empty() || work == 0) return 0;

  const double bytes = 2 * keys * step.key_rows() * static_cast<double>(size_of(dtype));
  const auto decoding = [&](int blocks) {
    return 5 + bytes / std::min(bandwidth, bandwidth_of_block * std::max(blocks - blocks % step.kv_heads, 1));
  };
  double least = decoding(multiprocessors) + work / multiprocessors + kernels_in_turn;
  int best = 0;
  for (const int more : {0, 8, 16, 32, 48}) {  // few, since each has graphs of its own
    const int aside = multiprocessors % 8 + more;
    if (aside == 0 || 2 * aside > multiprocessors) continue;
    const double time = std::max(3 + unevenness * work / aside, decoding(multiprocessors - aside));
    if (time < least) best = aside;
    least = std::min(time, least);
  }
  return best;
}

void execute_side_by_side(const Stream& stream, const PrefillAttention& prefill,
                          const PrefillAttention::Args& prefill_args, const DecodeAttention& decode,
                          const DecodeAttention::Args& decode_args, int aside, int multiprocessors) {
  auto first = state_of(prefill).bind(prefill_args, &stream, aside);
  auto second = state_of(decode).bind(decode_args, &stream, multiprocessors - aside);
  first.params.side_by_side = second.params.side_by_side = true;
  ops::Queue first_queue = state_of(prefill).queue(stream);
  ops::Queue second_queue = state_of(decode).queue(stream);
  first.enqueue_jobs(first_queue);
  second.enqueue(second_queue);
  first.enqueue_merge(first_queue);  // sooner, its blocks would wait in the way of the other's
}

}  // namespace kjit::models
