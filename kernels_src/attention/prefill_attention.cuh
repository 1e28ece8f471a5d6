// A job's rows are some tokens' query heads that share a KV head, 64 to a group. Its keys and values come
// through a ring, a tile at a time. The softmax of one tile runs while the tensor cores add the values of the
// tile before. One group has no registers for the outputs of a head of 512 dims, so two then have the same
// rows, and each adds half of the values.

#include "group_products.cuh"
#include "prefill_block.cuh"
#include "prefill_rows.cuh"
#include "prefill_scores.cuh"

namespace kjit::device {

template <int Groups, class Ring = FixedRing<Config::stages, bytes_of(Side::keys, Config::tile_keys)>>
struct KeysAndValues : Ring {
  KJIT_CONSTANT int stages = Config::stages;
  KJIT_CONSTANT Side stored_queries = Side::keys;

  KeysAndValues(u32 barriers, u32 address) : Ring{{}, barriers, address} {}

  void initialize(int fillers) const { Ring::initialize(4 * Groups, fillers); }

  template <class Copies>
  static void begin_job(Copies& /*copies*/, const PrefillJob& /*job*/) {}

  template <class Copies>
  void copy_keys(Copies& copies, const PrefillJob& job, int tile, u32 page) {
    copies.template copy_tile<Side::keys>(Ring::claim(), job, tile, page);
  }

  template <class Copies>
  void copy_values(Copies& copies, const PrefillJob& job, int tile, u32 page) {
    copies.template copy_tile<Side::values>(Ring::claim(), job, tile, page);
  }
};

template <int Groups, int Rows = (Config::halved ? 1 : Groups) * group_rows,
          class Block = PrefillBlock<Groups, Rows, KeysAndValues<Groups>>>
class PrefillAttention : public Block {
  KJIT_CONSTANT int own_dims = Config::value_dim / (Config::halved ? 2 : 1);

  /// With small heads the softmax takes long, and two groups overlap best if their products take turns.
  KJIT_CONSTANT bool takes_turns = hopper && Groups == 2 && Config::value_dim <= 128;
  /// Snippets take some of the registers that this needs.
  KJIT_CONSTANT int spare_panels = Config::scores_by_key && !Scoring::tilted ? 2
                                   : Config::masks || Config::changes_scores ? 4
                                                                             : 5;
  KJIT_CONSTANT bool holds_queries =
      hopper && panels_of(Side::keys) + panels_of(Side::values) <= spare_panels;

  using Products = GroupProducts<Config, Rows, Config::head_dim, own_dims, holds_queries>;
  using Softmax = RunningSoftmax<Scoring>;
  using Scores = typename Products::Scores;
  using Outputs = typename Products::Outputs;

  using Block::group_, Block::p_, Block::queries_, Block::tiles_;

 public:
  using Block::Block;

  void run() {
    Block::Team::template assign<Config::halved ? 32 : 0>(
        group_, [&] { Block::load(); }, [&] { multiply(); });
  }

 private:
  int first_row() const { return Config::halved ? 0 : group_ * group_rows; }
  int first_dim() const { return Config::halved ? group_ * own_dims : 0; }
  u32 own_values(TakenStage values) const {
    return values.address + first_dim() / panel_columns * key_panel_bytes;
  }

  void multiply() {
    if (group_ == 1) pass_turn();
    Block::for_each_job([&](const PrefillJob& job, int tiles, u32 queries) {
      if (uniform(job.tokens.size()) * Config::heads_per_block > first_row()) {
        attend(job, tiles, queries);
      } else {
        sit_out(tiles);
      }
    });
    if (group_ == 0) wait_for_turn();
  }

  void wait_for_turn() const {
    if constexpr (takes_turns)
      asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(2 * group_threads) : "memory");
  }

  void pass_turn() const {
    if constexpr (takes_turns)
      asm volatile("bar.arrive %0, %1;" ::"r"(2 - group_), "n"(2 * group_threads) : "memory");
  }

  bool in_whole_group(bool holds) const {
    int all;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.and.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
        : "=r"(all)
        : "r"(int{holds}), "r"(4 + group_), "n"(int{group_threads}));
    return uniform(all) != 0;
  }

  TakenStage take_tile() { return take_copied(tiles_); }

  /// For a group that has none of the job's rows.
  void sit_out(int tiles) {
    queries_.release();
#pragma unroll 1
    for (int stage = 0; stage < 2 * tiles; ++stage) {
      const int index = tiles_.take().index;
      __syncwarp();
      tiles_.release(index);
      if (stage % 2 == 1) continue;
      wait_for_turn();
      pass_turn();
    }
  }

  void attend(const PrefillJob& job, int tiles, u32 query_address) {
    const typename Products::OwnQueries queries{query_address + first_row() * panel_row_bytes};
    const JobRows<Outputs, own_dims> rows{p_, job, first_row(), first_dim()};
    const JobScores<Scores> scoring{p_, job, first_row()};
    Scores scores;
    Outputs outputs{};
    Softmax softmax;
    const auto weigh = [&](const auto& tile, TakenStage keys) {
      scores.settle();
      tiles_.release(keys.index);
      const auto fading = softmax.weigh(scores.fragments, scoring.adjust(scores, tile));
      scores.settle();
      return fading;
    };
    const auto finish = [&](TakenStage values) {
      finish_products<0>();
      outputs.settle();
      tiles_.release(values.index);
    };

    const TakenStage first_keys = take_tile();
    wait_for_turn();
    Products::score(scores, queries, first_keys.address);
    pass_turn();
    const auto first_seen =
        scoring.look_at(0, !Config::scores_by_key);  // going backwards, it seldom is clear
    finish_products<0>();
    if (holds_queries) queries_.release();
    weigh(first_seen, first_keys);
    TakenStage next = take_tile();
    auto weights = Products::round(scores);
    outputs.settle();
    bool vanished = false;
#pragma unroll 1
    for (int turn = 1; turn < tiles; ++turn) {
      wait_for_turn();
      Products::score(scores, queries, next.address);
      const TakenStage values = take_tile();
      Products::add_values(outputs, weights, own_values(values),
                           Config::scores_by_key && hopper && in_whole_group(vanished));
      pass_turn();
      const auto seen = scoring.look_at(turn);
      finish_products<1>();
      const auto fading = weigh(seen, next);
      next = take_tile();  // here, its loop keeps ptxas from waiting for the product before the softmax
      finish(values);
      scores.settle();
      weights = Products::round(scores);
      fading.apply(outputs.fragments);
      vanished = fading.vanished;
      outputs.settle();
    }
    if (!holds_queries) queries_.release();
    Products::add_values(outputs, weights, own_values(next));
    finish(next);
    rows.store(outputs, [&](int row) { return softmax.total(row); });
  }
};

}  // namespace kjit::device

using namespace kjit::device;

KJIT_PART
extern "C" __global__ void __launch_bounds__(PrefillAttention<Config::halved ? 2 : 1>::Team::threads, 1)
    prefill_attention(const __grid_constant__ PrefillAttentionParams params) {
  PrefillAttention<Config::halved ? 2 : 1>{params}.run();
}

KJIT_PART
extern "C" __global__ void __launch_bounds__(PrefillAttention<Config::most_groups>::Team::threads, 1)
    prefill_attention_wide(const __grid_constant__ PrefillAttentionParams params) {
  if constexpr (Config::most_groups == 2 && !Config::halved)
    PrefillAttention<Config::most_groups>{params}.run();
}

KJIT_PART
#include "prefill_plan_kernels.cuh"
