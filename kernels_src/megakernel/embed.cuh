#pragma once

#include "exchange.cuh"

namespace kjit::device::megakernel {

/// Starts the hidden state, on the threads that later add to it.
template <class Spec>
struct Embed {
  KJIT_CONSTANT Phase name = Phase::embed;

  void load(Block& /*block*/) const {}

  void work(Block& block) const {
    const Share share = MatrixShape<Spec::hidden, 1>::share();
    if (2 * threadIdx.x >= share.count) return;
    const int first = share.first + 2 * threadIdx.x;
    const float2 row = unpack_pair(pair_at(table, i64{block.shared.token} * Spec::hidden + first));
    const float scale = to_float(from_float<bf16>(Spec::scale));
    block.residual = unpack_pair(pack_pair<bf16>(row.x * scale, row.y * scale));
    send_pair(block, hidden_channel, first, block.residual);
  }

  const void* table;
};

}  // namespace kjit::device::megakernel
