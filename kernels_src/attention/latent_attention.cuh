// All heads share each key, whose first dims are its value too. A job has 64 rows, and their outputs are too
// many for one group. The first group scores a tile and hands its weights to the second, and then each adds
// half of the values.

#include "group_products.cuh"
#include "prefill_block.cuh"
#include "prefill_plan_kernels.cuh"
#include "prefill_rows.cuh"

namespace kjit::device {

class LatentAttention : public PrefillBlock<2, group_rows, false> {
  KJIT_CONSTANT int half_dims = Config::value_dim / 2;

  using Products = GroupProducts<Config, group_rows, half_dims>;
  using Softmax = RunningSoftmax<Config>;
  using Outputs = Products::Outputs;
  using Rows = JobRows<Outputs, half_dims>;

  /// From each thread of the first group to its twin.
  struct Handover {
    uint4 weights[Products::Weights::size][group_threads];
    float2 factors[group_threads];
  };

 public:
  explicit LatentAttention(const PrefillAttentionParams& params) : PrefillBlock{params} {
    if (threadIdx.x == 0) {
      given().initialize(group_threads);
      taken().initialize(group_threads);
    }
    __syncthreads();
  }

  void run() {
    work([&](const PrefillJob& job, int tiles, TakenStage queries) {
      const Rows rows{p_, job, 0, group_ * half_dims};
      if (group_ == 0) return lead(rows, tiles, queries);
      __syncwarp();
      queries_.release(queries.index);
      follow(rows, tiles);
    });
  }

 private:
  Handover& handover() const {
    return *reinterpret_cast<Handover*>(const_cast<u8*>(shared_pointer(base_ + end_offset)));
  }

  Barrier given() const { return {base_ + end_offset + u32{sizeof(Handover)}}; }
  Barrier taken() const { return {given().address + 8}; }

  /// Each thread arrives for itself: racecheck does not let a lane speak for its warp.
  template <class Write>
  void give(const Write& write) {
    parity_ ^= 1;
    taken().wait(parity_);
    write(handover());
    given().arrive();
  }

  template <class Read>
  void take(const Read& read) {
    given().wait(parity_);
    parity_ ^= 1;
    read(handover());
    taken().arrive();
  }

  static int twin() { return threadIdx.x % group_threads; }

  void lead(const Rows& rows, int tiles, TakenStage query_stage) {
    const Products::OwnQueries queries{query_stage.address};
    const Range clear = rows.clear_tiles();
    Outputs outputs{};
    Softmax softmax;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const TakenStage keys = take_tile();
      Products::Scores scores;
      Products::score(scores, queries, keys.address);
      finish_products<0>();
      scores.settle();
      if (tile == tiles - 1) queries_.release(query_stage.index);
      Softmax::prepare(scores.fragments, 1);
      if (!clear.holds(tile)) rows.hide_unseen(scores, tile);
      const Softmax::Fading fading = softmax.weigh(scores.fragments);
      const Products::Weights weights = Products::round(scores);
      give([&](Handover& handover) {
#pragma unroll
        for (int i = 0; i < weights.size; ++i)
          handover.weights[i][twin()] = __builtin_bit_cast(uint4, weights[i]);
        handover.factors[twin()] =
            fading.needed ? float2{fading.factors[0], fading.factors[1]} : float2{1, 1};
      });
      add_values(outputs, fading, weights, keys);
    }
    const Partial totals[] = {softmax.total(0), softmax.total(1)};
    give([&](Handover& handover) {
      handover.weights[0][twin()] = __builtin_bit_cast(
          uint4, float4{totals[0].level, totals[0].weight, totals[1].level, totals[1].weight});
    });
    rows.store(outputs, [&](int row) { return totals[row]; });
  }

  void follow(const Rows& rows, int tiles) {
    Outputs outputs{};
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const TakenStage keys = take_tile();
      Products::Weights weights;
      float2 factors;
      take([&](const Handover& handover) {
#pragma unroll
        for (int i = 0; i < weights.size; ++i)
          weights[i] = __builtin_bit_cast(MatrixA, handover.weights[i][twin()]);
        factors = handover.factors[twin()];
      });
      add_values(outputs,
                 {__any_sync(all_lanes, factors.x != 1 || factors.y != 1) != 0, {factors.x, factors.y}},
                 weights, keys);
    }
    Array<float2, 2> totals;
    take([&](const Handover& handover) {
      totals = __builtin_bit_cast(Array<float2, 2>, handover.weights[0][twin()]);
    });
    rows.store(outputs, [&](int row) { return Partial{{}, totals[row].x, totals[row].y}; });
  }

  void add_values(Outputs& outputs, const Softmax::Fading& fading, const Products::Weights& weights,
                  TakenStage keys) const {
    fading.apply(outputs.fragments);
    outputs.settle();
    Products::add_values(outputs, weights,
                         keys.address + group_ * half_dims / panel_columns * key_panel_bytes);
    finish_products<0>();
    outputs.settle();
    tiles_.release(keys.index);
  }

  u32 parity_ = 0;
};

extern "C" __global__ void __launch_bounds__(LatentAttention::Team::threads, 1)
    latent_attention(const __grid_constant__ PrefillAttentionParams params) {
  LatentAttention{params}.run();
}

}  // namespace kjit::device
