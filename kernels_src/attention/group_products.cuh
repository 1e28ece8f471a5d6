// Attention's two products for a group's 64 tokens. On Hopper each goes on by itself until it is waited for.
#pragma once

#include "../matrix/sums.cuh"

namespace kjit::device {

template <class Config, int BlockTokens, int OutputDims>
struct GroupProducts {
  using T = typename Config::Element;
  using Queries = Panels<false, BlockTokens>;
  using Keys = Panels<false, Config::tile_keys>;
  using Values = Panels<true, Config::tile_keys>;

  KJIT_CONSTANT int panels = ceil_div(Config::head_dim, panel_columns);
  KJIT_CONSTANT int slices = ceil_div(Config::head_dim, 16);

  using Scores = Sums<Config::tile_keys, float, true>;
  using Weights = Array<MatrixA, Config::tile_keys / 16>;
  using Outputs = Sums<round_up(OutputDims, hopper ? panel_columns : 16), float, true>;

  /// In registers, they spare shared memory a third of this product's reads.
  KJIT_CONSTANT bool holds_queries =
      hopper && !Config::latent && panels + ceil_div(OutputDims, panel_columns) <= 5;

  struct OwnQueries {
    explicit OwnQueries(u32 first_row) : address{first_row} {
#pragma unroll
      for (int s = 0; holds_queries && s < slices; ++s) held[s] = load(s);
    }

    MatrixA load(int s) const {
      return Queries{address + s / 4 * Queries::bytes}.left(Scores::row_of(0), s % 4);
    }

    auto operand(int s) const {
      if constexpr (holds_queries) {
        return held[s];
#if KJIT_HOPPER
      } else {
        return Queries{address}.descriptor(s % 4) + s / 4 * Queries::bytes / 16;
#endif
      }
    }

    u32 address;
    Array<MatrixA, slices> held;
  };

  /// scores = Q Kᵀ
  static void score(Scores& scores, const OwnQueries& queries, u32 keys) {
#if KJIT_HOPPER
    begin_products();
#pragma unroll
    for (int s = 0; s < slices; ++s) {
      start_product<T, Config::tile_keys, false>(scores.fragments, queries.operand(s),
                                                 Keys{keys}.descriptor(s % 4) + s / 4 * Keys::bytes / 16,
                                                 s > 0);
    }
    commit_products();
#else
    scores = {};
#pragma unroll
    for (int s = 0; s < slices; ++s) {
      const MatrixA own = queries.load(s);
#pragma unroll
      for (int f = 0; f < scores.count; f += 2)
        multiply_add<T>(&scores.fragments[f], own, Keys{keys + s / 4 * Keys::bytes}.right(8 * f, s % 4));
    }
#endif
  }

  static Weights round(const Scores& scores) {
    Weights weights;
#pragma unroll
    for (int s = 0; s < weights.size; ++s) weights[s] = as_operand<T>(&scores.fragments[2 * s]);
    return weights;
  }

  /// outputs += weights V
  static void add_values(Outputs& outputs, const Weights& weights, u32 values) {
#if KJIT_HOPPER
    begin_products();
#pragma unroll
    for (int s = 0; s < weights.size; ++s)
      start_product<T, 8 * Outputs::count, true>(outputs.fragments, weights[s], Values{values}.descriptor(s),
                                                 true);
    commit_products();
#else
#pragma unroll
    for (int s = 0; s < weights.size; ++s) {
#pragma unroll
      for (int f = 0; f < outputs.count; f += 2)
        multiply_add<T>(&outputs.fragments[f], weights[s], Values{values}.right(8 * f, s));
    }
#endif
  }
};

}  // namespace kjit::device
