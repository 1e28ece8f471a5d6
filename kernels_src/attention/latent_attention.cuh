// All heads share each key, whose first dims are its value too. A job has 64 rows, and their outputs are too
// many for one group. The leading group scores a tile, hands its weights over, and adds the values in the
// tile's back. The following group adds those in its front: if they are staggered, during the next softmax.

#include "group_products.cuh"
#include "latent_tiles.cuh"
#include "prefill_block.cuh"
#include "prefill_rows.cuh"
#include "prefill_scores.cuh"

namespace kjit::device {

class LatentAttention : public PrefillBlock<2, group_rows, LatentTiles> {
  KJIT_CONSTANT int back_values = Config::value_dim - front_dims;

  using Front = GroupProducts<Config, group_rows, front_dims, front_dims, staggered>;
  using Back = GroupProducts<Config, group_rows, dims_of(Side::back), back_values, false>;
  using Softmax = RunningSoftmax<Scoring, 8, false>;  // fading so many outputs holds both groups up
  using Totals = Array<float2, 2>;                    // each row's level and weight

  struct Weighed {
    Front::Weights weights;
    Softmax::PerRow fading;
  };

  /// The leading group's part of a job.
  class Leader {
   public:
    Leader(LatentAttention& block, const PrefillJob& job, int tiles, u32 queries)
        : block_{block},
          rows_{block.p_, job, 0, front_dims},
          scoring_{block.p_, job, 0},
          tiles_{tiles},
          held_stage_{staggered ? block.tiles_.fronts.take() : TakenStage{queries}},
          back_queries_{queries + query_bytes - bytes_of(Side::back, group_rows)} {}

    void run() {
      if constexpr (staggered) {
        weigh<false>(0);
        block_.tiles_.fronts.release(held_stage_.index);
#pragma unroll 1
        for (int tile = 1; tile < tiles_; ++tile) {
          add_values();
          weigh<true>(tile);
        }
        finish_tile();
      } else {
#pragma unroll 1
        for (int tile = 0; tile < tiles_; ++tile) {
          weigh<false>(tile);
          finish_tile();
        }
      }
      const Partial totals[] = {softmax_.total(0), softmax_.total(1)};
      block_.tiles_.handover.give(
          Totals{{{totals[0].level, totals[0].weight}, {totals[1].level, totals[1].weight}}});
      Handover::pass_turn();
      rows_.store(outputs_, [&](int row) { return totals[row]; });
      Handover::wait_for_release();
    }

   private:
    /// With `Overlaps`, the values of the tile before are still being added.
    template <bool Overlaps>
    void weigh(int tile) {
      Front::Scores scores;
      const TakenStage front = take_copied(block_.tiles_.fronts);
      Front::score(scores, front_queries_, front.address);
      if constexpr (Overlaps) {
        finish_products<1>();
        hand_over();
      }
      back_ = take_copied(block_.tiles_.backs);
      Back::score(scores, back_queries_, back_.address, true);
      if constexpr (Overlaps) start_follower();
      finish_products<0>();
      scores.settle();
      outputs_.settle();
      block_.tiles_.fronts.release(front.index);
      if (tile == tiles_ - 1) block_.queries_.release();

      const Softmax::Fading fading =
          softmax_.weigh(scores.fragments, scoring_.adjust(scores, scoring_.look_at(tile)));
      weighed_ = {Back::round(scores), fading.needed ? fading.factors : Softmax::PerRow{1, 1}};
      if (Overlaps || !staggered) fading.apply(outputs_.fragments);
      outputs_.settle();
    }

    void add_values() { Back::add_values(outputs_, weighed_.weights, back_.address); }

    void hand_over() const {
      block_.tiles_.backs.release(back_.index);
      block_.tiles_.handover.give(weighed_);
    }

    static void start_follower() {
      Handover::pass_turn();
      Handover::wait_for_release();
    }

    void finish_tile() {
      add_values();
      finish_products<0>();
      outputs_.settle();
      hand_over();
      start_follower();
    }

    LatentAttention& block_;
    JobRows<Back::Outputs, back_values> rows_;
    JobScores<Front::Scores> scoring_;
    int tiles_;
    TakenStage held_stage_;
    Front::OwnQueries front_queries_{held_stage_.address};
    Back::OwnQueries back_queries_;
    Back::Outputs outputs_{};
    Softmax softmax_;
    Weighed weighed_;  // of the latest tile
    TakenStage back_;
  };

 public:
  using PrefillBlock::PrefillBlock;

  void run() {
    const auto lead = [&] { for_each_job([&](const auto&... job) { Leader{*this, job...}.run(); }); };
    const auto follow = [&] { for_each_job([&](const auto&... job) { follow_job(job...); }); };
    Team::assign(
        group_, [&] { load(); }, lead, follow);
  }

 private:
  void follow_job(const PrefillJob& job, int tiles, u32 /*queries*/) {
    const int held_stage = staggered ? tiles_.fronts.take().index : 0;
    __syncwarp();
    queries_.release();
    if constexpr (staggered) tiles_.fronts.release(held_stage);

    Front::Outputs outputs{};
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const TakenStage front = take_copied(tiles_.fronts);
      const auto [weights, fading] = tiles_.handover.take<Weighed>();
      Softmax::Fading{__any_sync(all_lanes, fading[0] != 1 || fading[1] != 1) != 0, fading}.apply(
          outputs.fragments);
      outputs.settle();
      Handover::release_in_turn();
      Front::add_values(outputs, weights, front.address);
      finish_products<0>();
      outputs.settle();
      tiles_.fronts.release(front.index);
    }
    const auto totals = tiles_.handover.take<Totals>();
    Handover::release_in_turn();
    JobRows<Front::Outputs, front_dims>{p_, job, 0}.store(outputs, [&](int row) {
      return Partial{{}, totals[row].x, totals[row].y};
    });
  }
};

}  // namespace kjit::device

using namespace kjit::device;

KJIT_PART
extern "C" __global__ void __launch_bounds__(LatentAttention::Team::threads, 1)
    latent_attention(const __grid_constant__ PrefillAttentionParams params) {
  LatentAttention{params}.run();
}

KJIT_PART
#include "prefill_plan_kernels.cuh"
