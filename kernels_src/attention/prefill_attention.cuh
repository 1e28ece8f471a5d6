// A job is some tokens of one head, 64 to a group. Its keys and values come through a ring, a tile at a time.
// The softmax of one tile runs while the tensor cores add the values of the tile before.

#include "../common/dependent_launch.cuh"
#include "../matrix/roles.cuh"
#include "group_products.cuh"
#include "prefill_attention_params.h"
#include "running_softmax.cuh"

namespace kjit::device {

template <class Config, int Groups>
class PrefillAttention {
  KJIT_CONSTANT int block_tokens = Groups * group_rows;

  using T = typename Config::Element;
  using Products = GroupProducts<Config, block_tokens>;
  using Softmax = RunningSoftmax<Config>;
  using Outputs = typename Products::Outputs;

  KJIT_CONSTANT int query_bytes = Products::panels * Products::Queries::bytes;
  KJIT_CONSTANT int tile_bytes = Products::panels * Products::Keys::bytes;

  /// With small heads the softmax takes long, and two groups overlap best if their products take turns.
  KJIT_CONSTANT bool takes_turns = hopper && Groups == 2 && Config::head_dim <= 128;

  struct Job {
    int head;
    int first_token;
    int tiles;
  };

 public:
  explicit PrefillAttention(const PrefillAttentionParams& params) : p_{params} {
    if (warp_index() == 4 * Groups && elected()) {
      prefetch_tensor_map(p_.query);
      prefetch_tensor_map(p_.keys);
      prefetch_tensor_map(p_.values);
    }
    queries_.initialize(4 * Groups);
    tiles_.initialize(4 * Groups);
    if constexpr (hopper) publish_barriers();
    __syncthreads();
  }

  void run() {
    allow_next_kernel();
    wait_for_previous_kernel();
    Roles<Groups>::assign(
        group_, [&] { load(); }, [&] { multiply(); });
  }

 private:
  /// The last tokens have the most keys, so they go first. Blocks take jobs to and fro, which evens them out.
  template <class Visit>
  void for_each_job(const Visit& visit) const {
#pragma unroll 1
    for (int round = 0;; ++round) {
      const int job = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
      if (job >= p_.jobs) return;
      const int first_token = (p_.jobs - 1 - job) / Config::query_heads * block_tokens;
      const int keys = p_.keys.rows - max(p_.query.rows - first_token - block_tokens, 0);
      visit(Job{job % Config::query_heads, first_token, ceil_div(keys, Config::tile_keys)});
    }
  }

  template <int Stages, int Bytes>
  static void fill(FixedRing<Stages, Bytes>& ring, const Matrix& matrix, int head, int row) {
    ring.fill(Bytes, [&](const Stage& stage) {
#pragma unroll
      for (int panel = 0; panel < Products::panels; ++panel)
        stage.load_from_layer(panel * (Bytes / Products::panels), matrix, head, row, panel * panel_columns);
    });
  }

  void load() {
    for_each_job([&](const Job& job) {
      const int kv_head = job.head / (Config::query_heads / Config::kv_heads);
      fill(tiles_, p_.keys, kv_head, 0);
      fill(queries_, p_.query, job.head, job.first_token);
#pragma unroll 1
      for (int tile = 0; tile < job.tiles; ++tile) {
        if (tile + 1 < job.tiles) fill(tiles_, p_.keys, kv_head, (tile + 1) * Config::tile_keys);
        fill(tiles_, p_.values, kv_head, tile * Config::tile_keys);
      }
    });
    tiles_.finish_filling();
  }

  void wait_for_turn() const {
    if constexpr (takes_turns)
      asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(2 * group_threads) : "memory");
  }

  void pass_turn() const {
    if constexpr (takes_turns)
      asm volatile("bar.arrive %0, %1;" ::"r"(2 - group_), "n"(2 * group_threads) : "memory");
  }

  void multiply() {
    if (group_ == 1) pass_turn();
    for_each_job([&](const Job& job) { attend(job); });
    if (group_ == 0) wait_for_turn();
  }

  void attend(const Job& job) {
    const int warp_token = job.first_token + group_ * group_rows + Outputs::row_of(0);
    const u32 queries = queries_.take().address + group_ * group_rows * panel_row_bytes;
    typename Products::Scores scores;
    Outputs outputs{};
    Softmax softmax;
    const auto weigh = [&](int tile, TakenStage keys) {
      scores.settle();
      tiles_.release(keys.index);
      softmax.hide_later_keys(scores.fragments,
                              p_.keys.rows - p_.query.rows + warp_token - tile * Config::tile_keys);
      const auto fading = softmax.weigh(scores.fragments);
      scores.settle();
      return fading;
    };
    const auto finish = [&](TakenStage values) {
      finish_products<0>();
      outputs.settle();
      tiles_.release(values.index);
    };

    const TakenStage first_keys = tiles_.take();
    wait_for_turn();
    Products::score(scores, queries, first_keys.address);
    pass_turn();
    finish_products<0>();
    weigh(0, first_keys);
    TakenStage next = tiles_.take();
    auto weights = Products::round(scores);
    outputs.settle();
#pragma unroll 1
    for (int tile = 1; tile < job.tiles; ++tile) {
      wait_for_turn();
      Products::score(scores, queries, next.address);
      const TakenStage values = tiles_.take();
      Products::add_values(outputs, weights, values.address);
      pass_turn();
      finish_products<1>();
      const auto fading = weigh(tile, next);
      next = tiles_.take();  // here, its loop keeps ptxas from waiting for the product before the softmax
      finish(values);
      scores.settle();
      weights = Products::round(scores);
#pragma unroll
      for (int i = 0; i < 4 * outputs.count; ++i) outputs.fragments[i / 4][i % 4] *= fading[i / 2 % 2];
      outputs.settle();
    }
    queries_.release(0);
    Products::add_values(outputs, weights, next.address);
    finish(next);
    store(outputs, softmax, job.head, warp_token);
  }

  void store(const Outputs& outputs, const Softmax& softmax, int head, int warp_token) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float share = __fdividef(1, softmax.total(row));
      const int token = warp_token + row * 8 + quad();
      if (token >= p_.query.rows) continue;
      u32* pairs = reinterpret_cast<u32*>(p_.output.row<T>(token, head)) + quad_lane();
#pragma unroll
      for (int f = 0; f < Config::head_dim / 8; ++f) {
        const MatrixC& sums = outputs.fragments[f];
        pairs[4 * f] = pack_pair<T>(sums[2 * row] * share, sums[2 * row + 1] * share);
      }
    }
  }

  static u32 base_address() {
    extern __shared__ __align__(1024) u8 attention_memory[];
    return __shfl_sync(all_lanes, shared_address(attention_memory), 0);
  }

  const PrefillAttentionParams& p_;
  int group_ = warp_index() / 4;
  u32 base_ = base_address();
  FixedRing<1, query_bytes> queries_{{}, base_, base_ + prefill_barrier_bytes};
  FixedRing<Config::stages, tile_bytes> tiles_{{}, base_ + 16, base_ + prefill_barrier_bytes + query_bytes};
};

extern "C" __global__ void __launch_bounds__(Roles<1>::threads, 1)
    prefill_attention(const __grid_constant__ PrefillAttentionParams params) {
  PrefillAttention<Config, 1>{params}.run();
}

extern "C" __global__ void __launch_bounds__(Roles<2>::threads, 1)
    prefill_attention_wide(const __grid_constant__ PrefillAttentionParams params) {
  if constexpr (Config::most_groups == 2) PrefillAttention<Config, 2>{params}.run();
}

}  // namespace kjit::device
