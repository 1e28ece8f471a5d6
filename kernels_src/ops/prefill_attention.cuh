// A block takes a few tokens of one head, 16 to a warp, and goes through the keys with a running softmax.
// Each product hides the loading of the other's operand.

#include "../common/dependent_launch.cuh"
#include "../common/shared_tile.cuh"
#include "prefill_attention_params.h"

namespace kjit::device {

template <class Config>
class PrefillAttention {
  using T = typename Config::Element;

  KJIT_CONSTANT int threads = Config::warps * warp_size;
  KJIT_CONSTANT int block_tokens = Config::warps * 16;
  KJIT_CONSTANT int dim = ceil_div(Config::head_dim, 16) * 16;

  using QueryTile = SharedTile<block_tokens, dim>;
  using KeyTile = SharedTile<Config::tile_keys, dim>;
  using Scores = Array<MatrixC, Config::tile_keys / 8>;

 public:
  /// The last tokens have the most keys, so their blocks go first.
  explicit PrefillAttention(const PrefillAttentionParams& p)
      : p_{p},
        head_{static_cast<int>(blockIdx.x % Config::query_heads)},
        first_token_{static_cast<int>((gridDim.x - 1 - blockIdx.x) / Config::query_heads * block_tokens)} {}

  void run() {
    const int end = p_.length - max(p_.tokens - first_token_ - block_tokens, 0);
    allow_next_kernel();
    wait_for_previous_kernel();
    queries_.template load<threads>(p_.query.row<const T>(first_token_, head_), p_.query.outer_stride,
                                    p_.tokens - first_token_, Config::head_dim);
    load(keys_, p_.keys, 0);
#pragma unroll 1
    for (int first = 0; first < end; first += Config::tile_keys) {
      wait_for_tile();
      load(values_, p_.values, first);
      Scores scores = score(first);
      wait_for_tile();
      if (first + Config::tile_keys < end) load(keys_, p_.keys, first + Config::tile_keys);
      weigh(scores);
#pragma unroll
      for (int key = 0; key < Config::tile_keys; key += 16) {
        const MatrixA weights = as_operand<T>(&scores[key / 8]);
#pragma unroll
        for (int d = 0; d < dim; d += 16) multiply_add<T>(&sums_[d / 8], weights, values_.by_columns(key, d));
      }
    }
    store();
  }

 private:
  static int warp_row() { return threadIdx.x / warp_size * 16; }

  void load(KeyTile tile, const InputRows& cache, int first) const {
    const int kv_head = head_ / (Config::query_heads / Config::kv_heads);
    tile.template load<threads>(cache.row<const T>(kv_head, first), cache.inner_stride, p_.length - first,
                                Config::head_dim);
    commit_copies();
  }

  static void wait_for_tile() {
    wait_for_copies<0>();
    __syncthreads();
  }

  Scores score(int first_key) const {
    Scores scores{};
#pragma unroll
    for (int d = 0; d < dim; d += 16) {
      const MatrixA queries = queries_.square(warp_row(), d);
#pragma unroll
      for (int key = 0; key < Config::tile_keys; key += 16)
        multiply_add<T>(&scores[key / 8], queries, keys_.by_rows(key, d));
    }
    const int last_seen = p_.length - p_.tokens + first_token_ + warp_row() - first_key;  // by the top row
    if (last_seen < Config::tile_keys - 1) {
#pragma unroll
      for (int i = 0; i < 4 * scores.size; ++i) {
        if (i / 4 * 8 + 2 * quad_lane() + i % 2 > last_seen + i / 2 % 2 * 8 + quad())
          scores[i / 4][i % 4] = -__int_as_float(0x7f800000);
      }
    }
    return scores;
  }

  /// Turns scores into weights, relative to the highest score so far.
  void weigh(Scores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = highest_[half];
#pragma unroll
      for (int f = 0; f < scores.size; ++f)
        highest = fmaxf(highest, fmaxf(scores[f][2 * half], scores[f][2 * half + 1]));
      highest = fmaxf(highest, __shfl_xor_sync(all_lanes, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(all_lanes, highest, 2));
      const auto weight_of = [&](float score) { return exp2f((score - highest) * Config::log2_scale); };
      const float fading = weight_of(highest_[half]);
      highest_[half] = highest;
      totals_[half] *= fading;
#pragma unroll
      for (int i = 0; i < 2 * scores.size; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = weight_of(score);
        totals_[half] += score;
      }
#pragma unroll
      for (int i = 0; i < 2 * sums_.size; ++i) sums_[i / 2][2 * half + i % 2] *= fading;
    }
  }

  void store() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = totals_[half] + __shfl_xor_sync(all_lanes, totals_[half], 1);
      total += __shfl_xor_sync(all_lanes, total, 2);
      const int token = first_token_ + warp_row() + half * 8 + quad();
      if (token >= p_.tokens) continue;
      const float share = __fdividef(1, total);
      u32* pairs = reinterpret_cast<u32*>(p_.output.row<T>(token, head_)) + quad_lane();
#pragma unroll
      for (int f = 0; f < Config::head_dim / 8; ++f)
        pairs[4 * f] = pack_pair<T>(sums_[f][2 * half] * share, sums_[f][2 * half + 1] * share);
    }
  }

  const PrefillAttentionParams& p_;
  int head_;
  int first_token_;
  QueryTile queries_{dynamic_shared_address()};
  KeyTile keys_{queries_.address + QueryTile::bytes};
  KeyTile values_{keys_.address + KeyTile::bytes};

  // For the thread's two tokens. Its totals are of its own keys alone.
  Array<MatrixC, dim / 8> sums_{};
  Array<float, 2> highest_{-0x1p127F, -0x1p127F};
  Array<float, 2> totals_{};
};

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(Config::warps * 32)
    prefill_attention(const __grid_constant__ kjit::device::PrefillAttentionParams params) {
  kjit::device::PrefillAttention<Config>{params}.run();
}
