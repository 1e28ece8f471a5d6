// Sort, the two layers, and the sum.

#include "../common/chunk.cuh"
#include "expert_layer.cuh"

namespace kjit::device {

struct FirstConfig : Config {
  using Epilogue = Gate;
  KJIT_CONSTANT bool has_snippet = gate_has_snippet;
  KJIT_CONSTANT bool is_first = true;
  KJIT_CONSTANT bool gated = has_gate;
  KJIT_CONSTANT int inputs = Config::hidden;
};

template <class Layer, template <class, int, class> class Rows>
using NarrowExperts = ExpertLayer<Layer, 1, ExpertNarrowWidths, 32, Rows>;

template <class Layer, template <class, int, class> class Rows>
void run_wide(const ExpertLayerParams& params) {
  if constexpr (!Layer::packed) {
    ExpertLayer<Layer, 2, ExpertWideWidths, Layer::max_width, Rows>{params}.run();
  } else if constexpr (Layer::rounded && Layer::group_size != 0) {
    ExpertLayer<Layer, 2, QuantWideWidths, 128, Rows>{params}.run();
  } else {
    ExpertLayer<Layer, 2, decltype(QuantWideWidths{} + QuantWidestWidths{}), Layer::max_width, Rows>{params}
        .run();
  }
}

/// A thread takes a chunk of a token.
inline void sum_experts(const ExpertSumParams& p) {
  using T = Config::Element;
  const int token = blockIdx.x;
  const int first = min((blockIdx.y * sum_threads + threadIdx.x) * Chunk<T>::size, Config::hidden);
  const auto chunk_at = [&](const T* row) {
    return row != nullptr && first < Config::hidden ? *reinterpret_cast<const Chunk<T>*>(row + first)
                                                    : Chunk<T>{};
  };
  const auto own_row = [&](const InputRows& all) {
    return all.data != nullptr ? all.row<const T>(token, 0) : nullptr;
  };

  // All but the outputs were ready before the first layer began.
  const int turn = min(lane_index(), Config::top_k - 1);
  const int its_row = row_of(p.picks, token * Config::top_k + turn);
  const float its_weight = *p.weights.row<const float>(token, turn);
  const Chunk<T> residual = chunk_at(own_row(p.residual));
  const Chunk<T> shared = chunk_at(own_row(p.shared));
  const float share = p.shared_gate.data != nullptr ? sigmoid(p.shared_gate[token]) : 1;
  wait_for_previous_kernel();

  Array<Chunk<T>, Config::top_k> outputs;
#pragma unroll
  for (int k = 0; k < Config::top_k; ++k) {
    const int row = __shfl_sync(all_lanes, its_row, k);
    outputs[k] =
        chunk_at(row != nowhere ? static_cast<const T*>(p.outputs) + i64{row} * Config::hidden : nullptr);
  }
  typename Chunk<T>::Floats sums{};
#pragma unroll
  for (int k = 0; k < Config::top_k; ++k) {
    const float weight = __shfl_sync(all_lanes, its_row != nowhere ? its_weight : 0, k);
#pragma unroll
    for (int i = 0; i < sums.size; ++i) sums[i] = fmaf(weight, outputs[k][i], sums[i]);
  }
#pragma unroll
  for (int i = 0; i < sums.size; ++i) sums[i] = fmaf(share, shared[i], sums[i]) + residual[i];
  if (first < Config::hidden) store_whole(p.y.row<T>(token, first), Chunk<T>::round(sums));
}

}  // namespace kjit::device

using namespace kjit::device;

KJIT_PART
extern "C" __global__ void __launch_bounds__(sort_threads, 1)
    experts_sort(const __grid_constant__ Picks picks) {
  __shared__ PickSorter::Shared shared;
  allow_next_kernel();
  const PickSorter sorter{picks, shared};
  wait_for_previous_kernel();
  sorter.run();
}

extern "C" __global__ void __launch_bounds__(sum_threads)
    experts_sum(const __grid_constant__ ExpertSumParams params) {
  allow_next_kernel();
  sum_experts(params);
}

KJIT_PART
/// Several narrow ones fit on a multiprocessor.
extern "C" __global__ void __launch_bounds__(Pipeline<1>::threads, hopper ? 4 : 2)
    experts_up(const __grid_constant__ ExpertLayerParams params) {
  NarrowExperts<FirstConfig, GatheredRows>{params}.run();
}

extern "C" __global__ void __launch_bounds__(Pipeline<1>::threads, hopper ? 4 : 2)
    experts_up_lone(const __grid_constant__ ExpertLayerParams params) {
  ExpertLayer<FirstConfig, 1, Widths<hopper ? 8 : 16>, 32, SortedRows>{params}.run();
}

KJIT_PART
extern "C" __global__ void __launch_bounds__(Pipeline<1>::threads, hopper ? 4 : 2)
    experts_down(const __grid_constant__ ExpertLayerParams params) {
  NarrowExperts<Config, SortedRows>{params}.run();
}

KJIT_PART
extern "C" __global__ void __launch_bounds__(Pipeline<2>::threads, 1)
    experts_up_wide(const __grid_constant__ ExpertLayerParams params) {
  run_wide<FirstConfig, GatheredRows>(params);
}

KJIT_PART
extern "C" __global__ void __launch_bounds__(Pipeline<2>::threads, 1)
    experts_down_wide(const __grid_constant__ ExpertLayerParams params) {
  run_wide<Config, SortedRows>(params);
}
