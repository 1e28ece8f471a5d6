// The quantised layer on CUDA cores, written to be plainly right. A warp takes one feature of a few tokens.

#include "../common/reduce.cuh"
#include "quant_linear_params.h"
#include "unpack.cuh"

namespace kjit::device {

template <class Config>
void plain_quant_linear(const QuantLinearParams& p) {
  using T = typename Config::Element;
  using Sum = typename Config::Sum;
  constexpr WeightLayout layout = layout_of<Config>();
  const int strips = ceil_div(p.output.features, plain_warps);
  const int feature = blockIdx.x % strips * plain_warps + threadIdx.x / warp_size;
  const i64 first_token = blockIdx.x / strips * plain_tokens;
  if (feature >= p.output.features) return;

  const int row = feature % group_rows;
  const u32* words = p.weight.words + feature / group_rows * p.weight.words_stride;
  const u16* scales = p.weight.scales + feature / group_rows * p.weight.scales_stride + row;
  const auto scale_of = [&](int input) { return to_float(T{scales[layout.group_of(input) * group_rows]}); };

  Array<Sum, plain_tokens> sums{};
  const int stored_columns = p.weight.inputs / (Config::sparse ? 2 : 1);
  for (int stored = lane_index(); stored < stored_columns; stored += warp_size) {
    const int block = stored / layout.stored_columns();
    const auto entry =
        layout.entry(words + block * layout.block_words(), row, stored % layout.stored_columns());
    const int input = block * block_inputs + entry.input;
#pragma unroll
    for (int t = 0; t < plain_tokens; ++t) {
      if (first_token + t >= p.x.rows) break;
      const T* x = static_cast<const T*>(p.x.data) + (first_token + t) * p.x.stride;
      if constexpr (Config::integer) {
        // The order moves three bits of an index round by one, so applying it twice undoes it.
        const int place = input_at(input_at(input, Config::sparse), Config::sparse);
        sums[t] += entry.value * reinterpret_cast<const i8*>(x)[place];
      } else {
        sums[t] += entry.value * scale_of(input) * to_float(x[input]);
      }
    }
  }

#pragma unroll
  for (int t = 0; t < plain_tokens; ++t) {
    const i64 token = first_token + t;
    if (token >= p.x.rows) break;
    float y;
    if constexpr (Config::integer) {
      y = __reduce_add_sync(all_lanes, sums[t]) * p.token_scales[token] * scale_of(0);
    } else {
      y = group_sum<warp_size>(sums[t]);
    }
    if constexpr (Config::bias) y += to_float(static_cast<const T*>(p.output.bias)[feature]);
    if (lane_index() == 0) static_cast<float*>(p.output.y)[token * p.output.y_stride + feature] = y;
  }
}

}  // namespace kjit::device

extern "C" __global__ void quant_linear_plain(
    const __grid_constant__ kjit::device::QuantLinearParams params) {
  kjit::device::plain_quant_linear<Config>(params);
}
