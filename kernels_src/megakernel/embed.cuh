#pragma once

#include "team.cuh"

namespace kjit::device::megakernel {

/// Starts the hidden state.
template <class Spec>
struct Embed {
  KJIT_CONSTANT Phase name = Phase::embed;

  void load(Block& /*block*/) const {}

  void work(Block& block) const {
    constexpr int fours = Spec::hidden / 4;
    const Share share = own_share(block.token_count() * fours);
    const float scale = to_float(from_float<bf16>(Spec::scale));
#pragma unroll 1
    for (u32 item = share.first + threadIdx.x; item < share.first + share.count; item += worker_threads) {
      const int token = item / fours;
      const int first = 4 * (item % fours);
      const auto row = Four<bf16>::at(table, i64{block.shared.token_ids[token]} * Spec::hidden + first);
      send(four_at(block, hidden_channel, token, first), block.phase,
           four_of([&](int e) { return row[e] * scale; }));
    }
  }

  const void* table;
};

}  // namespace kjit::device::megakernel
