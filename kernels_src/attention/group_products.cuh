// Attention's two products for a group's 64 tokens. On Hopper each goes on by itself until it is waited for.
#pragma once

#include "../matrix/sums.cuh"

namespace kjit::device {

/// Queries that are held in registers spare shared memory a third to a half of the first product's reads.
template <class Config, int BlockTokens, int KeyDims, int OutputDims, bool HoldsQueries>
struct GroupProducts {
  using T = typename Config::Element;
  using Queries = Panels<false, BlockTokens>;
  using Keys = Panels<false, Config::tile_keys>;
  using Values = Panels<true, Config::tile_keys>;

  KJIT_CONSTANT int slices = ceil_div(KeyDims, 16);

  using Scores = Sums<Config::tile_keys, float, true>;
  using Weights = Array<MatrixA, Config::tile_keys / 16>;
  using Outputs = Sums<round_up(OutputDims, hopper ? panel_columns : 16), float, true>;

  struct OwnQueries {
    explicit OwnQueries(u32 first_row) : address{first_row} {
#pragma unroll
      for (int s = 0; HoldsQueries && s < slices; ++s) held[s] = load(s);
    }

    MatrixA load(int s) const {
      return Queries{address + s / 4 * Queries::bytes}.left(Scores::row_of(0), s % 4);
    }

    auto operand(int s) const {
      if constexpr (HoldsQueries) {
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

  /// scores = Q Kᵀ, plus scores if `add`
  static void score(Scores& scores, const OwnQueries& queries, u32 keys, bool add = false) {
#if KJIT_HOPPER
    begin_products();
#pragma unroll
    for (int s = 0; s < slices; ++s) {
      start_product<T, Config::tile_keys, false>(scores.fragments, queries.operand(s),
                                                 Keys{keys}.descriptor(s % 4) + s / 4 * Keys::bytes / 16,
                                                 add || s > 0);
    }
    commit_products();
#else
    if (!add) scores = {};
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

  /// outputs += weights V. On Hopper the whole group may know that they are `all_zero`.
  static void add_values(Outputs& outputs, const Weights& weights, u32 values,
                         [[maybe_unused]] bool all_zero = false) {
#if KJIT_HOPPER
    constexpr int width = smaller(8 * Outputs::count, widest_product);
    constexpr int rest = 8 * Outputs::count - width;
    if (all_zero) {
      // Spelt apart from the other: merged into one, they would make two batches of the products.
      asm volatile("wgmma.commit_group.sync.aligned; // of nothing" ::: "memory");
      return;
    }
    begin_products();
#pragma unroll
    for (int s = 0; s < weights.size; ++s) {
      const u64 slice = Values{values}.descriptor(s);
      start_product<T, width, true>(outputs.fragments, weights[s], slice, true);
      if constexpr (rest > 0) {
        start_product<T, rest, true>(outputs.template from_column<width>(), weights[s],
                                     slice + width / panel_columns * Values::bytes / 16, true);
      }
    }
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
