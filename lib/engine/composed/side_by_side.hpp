// Single tokens wait on memory, and need only some of the chip to keep it busy. So the attention of a few
// prompts, or to shared keys, can run beside theirs.
#pragma once

#include <kjit/ops/decode_attention.hpp>
#include <kjit/ops/prefill_attention.hpp>

#include "engine/composed/batch_inputs.hpp"

namespace kjit::models {

/// How many multiprocessors the prompts get, or with none the shared keys. It is 0 if all had better take
/// turns.
int multiprocessors_aside(const Pass& pass, const Attention& step, const CacheLayout& layout,
                          int multiprocessors);

/// Queues both. They must have workspaces of their own, and the first one's offsets and lengths must be older
/// than the latest product.
void execute_side_by_side(const Stream& stream, const PrefillAttention& prefill,
                          const PrefillAttention::Args& prefill_args, const DecodeAttention& decode,
                          const DecodeAttention::Args& decode_args, int aside, int multiprocessors);

}  // namespace kjit::models
