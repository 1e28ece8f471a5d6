// The part of a chunk's work that needs no state, so all chunks can do it at once.
//
// With G the running sum of the log decays and M_ij = exp(G_i - G_j), the errors E of a chunk solve
// (I + A) E = β (V - exp(G) K S), where A_ij = β_i M_ij k_i·k_j below the diagonal. `solve` is (I + A)⁻¹ β.
// The outputs are exp(G) Q S + `mix` E, where mix_ij = M_ij q_i·k_j up to the diagonal.
#pragma once

#include "../common/reduce.cuh"
#include "../common/shared_tile.cuh"
#include "gates.cuh"

namespace kjit::device {

/// By one warp, with a token for each thread.
template <class Config>
class ChunkPreparer {
  static_assert(recurrent_chunk == warp_size);
  using Tile = SharedTile<recurrent_chunk, Config::key_dim>;
  using Square = float[recurrent_chunk][recurrent_chunk + 4];

 public:
  /// For the chunk that `tokens` start with.
  static void run(const DeltaRuleParams& p, Range tokens, int head, DeltaChunk& out) {
    __shared__ __align__(16) u8 tiles[2][Tile::bytes];
    __shared__ __align__(16) Square key_products;
    __shared__ __align__(16) Square query_products;
    const Tile keys{shared_address(tiles[0])};
    const Tile queries{shared_address(tiles[1])};
    const int first = tokens.begin;
    const int own = threadIdx.x;
    const int key_head = key_head_of<Config>(head);
    keys.template load<warp_size>(p.key.row<const bf16>(first, key_head), p.key.outer_stride, tokens.size());
    queries.template load<warp_size>(p.query.row<const bf16>(first, key_head), p.query.outer_stride,
                                     tokens.size());
    commit_copies();
    const Gates gates = first + own < tokens.end ? Gates::of(p, first + own, head) : Gates{};
    // A decay of exp(-40) already leaves nothing, and more would cost the later differences their digits.
    const float level = running_sum(gates.log_decay < -40 ? -40 : gates.log_decay);
    wait_for_copies<0>();
    __syncthreads();

    const float key_scale = key_factor(squares(keys));
    const float query_scale = query_factor<Config>(squares(queries));
    multiply(key_products, keys, keys);
    multiply(query_products, queries, keys);
    __syncthreads();

    const float decay = expf(level);
    out.factors.recall[own] = decay * key_scale;
    out.factors.readout[own] = decay * query_scale;
    out.factors.write[own] = expf(of_token(level, recurrent_chunk - 1) - level) * key_scale;
    out.factors.decay[own] = decay;
#pragma unroll 8
    for (int i = 0; i < recurrent_chunk; ++i) {
      const float gap = of_token(level, i) - level;
      const float fading = __expf(gap) * key_scale;
      const float mix = query_products[i][own] * of_token(query_scale, i) * fading;
      store(out, DeltaChunk::mix_high, i, own <= i ? mix : 0);  // chosen, since a later key may be NaN
      key_products[i][own] *= of_token(gates.beta * key_scale, i) * fading;
    }
    __syncthreads();

    Array<float, recurrent_chunk> column;
#pragma unroll
    for (int i = 0; i < recurrent_chunk; ++i) {
      column[i] = i == own ? gates.beta : 0;
#pragma unroll
      for (int j = 0; j < i; ++j) column[i] -= key_products[i][j] * column[j];
      store(out, DeltaChunk::solve_high, i, column[i]);
    }
  }

 private:
  static float of_token(float value, int token) { return __shfl_sync(all_lanes, value, token); }

  static float squares(Tile tile) {
    Array<float, 2> sums{};
#pragma unroll 4
    for (int index = 0; index < Config::key_dim / 8; ++index) {
      const auto chunk = tile.template chunk<bf16>(threadIdx.x, index);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i % 2] += chunk[i] * chunk[i];
    }
    return sums[0] + sums[1];
  }

  /// a bᵀ
  static void multiply(Square& product, Tile a, Tile b) {
    Array<Array<MatrixC, 4>, 2> sums{};
#pragma unroll 2
    for (int d = 0; d < Config::key_dim; d += 16) {
      const auto first_keys = b.by_rows(0, d);
      multiply_add<bf16>(&sums[0][0], a.square(0, d), first_keys);
      const MatrixA lower = a.square(16, d);
      multiply_add<bf16>(&sums[1][0], lower, first_keys);
      multiply_add<bf16>(&sums[1][2], lower, b.by_rows(16, d));
    }
#pragma unroll
    for (int i = 0; i < 32; ++i)
      product[i / 16 * 16 + i / 2 % 2 * 8 + quad()][i / 4 % 4 * 8 + 2 * quad_lane() + i % 2] =
          sums[i / 16][i / 4 % 4][i % 4];
  }

  static void store(DeltaChunk& out, int high_matrix, int row, float value) {
    const bf16 high = from_float<bf16>(value);
    out.matrix[high_matrix][row][threadIdx.x] = high.bits;
    out.matrix[high_matrix + 1][row][threadIdx.x] = from_float<bf16>(value - to_float(high)).bits;
  }
};

}  // namespace kjit::device
