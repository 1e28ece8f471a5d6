// The quantised layer on CUDA cores, written to be plainly right. A warp takes one feature of a few tokens.

#include "../common/reduce.cuh"
#include "quant_linear_params.h"
#include "unpack.cuh"

namespace kjit::device {

template <class Config>
class PlainQuantLinear {
  using T = typename Config::Element;
  using Epilogue = typename Config::Epilogue;
  using Results = Array<float, plain_tokens>;

 public:
  explicit PlainQuantLinear(const QuantLinearParams& p)
      : p_{p},
        feature_{static_cast<int>(blockIdx.x % strips() * plain_warps + threadIdx.x / warp_size)},
        first_token_{blockIdx.x / strips() * plain_tokens} {}

  void run() const {
    const LayerOutput& out = p_.output;
    if (feature_ >= out.features) return;
    const Results own = products(feature_);
    const Results up = Config::gated ? products(out.features + feature_) : own;
#pragma unroll
    for (int t = 0; t < plain_tokens; ++t) {
      const i64 token = first_token_ + t;
      if (token >= p_.x.rows || lane_index() != 0) break;
      float y = Epilogue::apply({Epilogue{}, out.inputs}, own[t], up[t], token, feature_, 0);
      if constexpr (Config::residual) {
        const i64 place = token * out.residual_stride + feature_;
        y += out.wide_residual ? static_cast<const float*>(out.residual)[place]
                               : to_float(static_cast<const T*>(out.residual)[place]);
      }
      static_cast<float*>(out.y)[token * out.y_stride + feature_] = y;
    }
  }

 private:
  int strips() const { return ceil_div(p_.output.features, plain_warps); }

  float fp4_scale(const typename Config::Scale* scales, int row, int group) const {
    constexpr int each = sizeof(*scales);
    const u32 byte = scales[group / each * group_rows + row] >> group % each * 8 & 0xff;
    if (type_of<Config> == WeightType::mxfp4) return ldexpf(1, static_cast<int>(byte) - 127);
    const int first = layout_of<Config>().own_scales_offset(p_.weight.inputs) / sizeof(float);
    return e4m3_value(byte) * reinterpret_cast<const float*>(scales)[first + row];
  }

  /// With its bias.
  Results products(int layer_row) const {
    constexpr WeightLayout layout = layout_of<Config>();
    const int place = RowOrder{p_.output.features, Config::gated}.place_of(layer_row);
    const int tile = place / group_rows;
    const int row = place % group_rows;
    const auto* words = reinterpret_cast<const u32*>(p_.weight.words + tile * p_.weight.words_stride);
    const auto* scales =
        reinterpret_cast<const typename Config::Scale*>(p_.weight.scales + tile * p_.weight.scales_stride);
    const auto* zeros = reinterpret_cast<const i8*>(p_.weight.zeros + tile * p_.weight.zeros_stride);
    const auto scale_of = [&](int group) {
      if constexpr (is_fp4(type_of<Config>)) {
        return fp4_scale(scales, row, group);
      } else {
        return to_float(scales[(group * group_rows + row) / layout.rows_to_a_scale()]);
      }
    };

    Array<typename Config::Sum, plain_tokens> sums{};
    const int stored_columns = p_.weight.inputs / (Config::sparse ? 2 : 1);
    for (int stored = lane_index(); stored < stored_columns; stored += warp_size) {
      const int block = stored / layout.stored_columns();
      const auto entry =
          layout.entry(words + block * layout.block_words(), row, stored % layout.stored_columns());
      const int input = block * block_inputs + entry.input;
      const int group = layout.group_of(input);
      const float value = layout.type == WeightType::e4m3 ? e4m3_value(entry.value)
                          : is_fp4(layout.type)
                              ? fp4_value(entry.value)
                              : entry.value - (Config::zero_points ? zeros[group * group_rows + row] : 0);
#pragma unroll
      for (int t = 0; t < plain_tokens; ++t) {
        const i64 token = first_token_ + t;
        if (token >= p_.x.rows) break;
        const T* x = static_cast<const T*>(p_.x.data) + token * p_.x.stride;
        const auto* bytes = reinterpret_cast<const i8*>(x);
        if constexpr (Config::integer) {
          // The order moves three bits of an index round by one, so applying it twice undoes it.
          sums[t] += entry.value * bytes[input_at(input_at(input, Config::sparse), Config::sparse)];
        } else if constexpr (Config::rounded) {
          sums[t] += value * e4m3_value(bytes[input]) *
                     (scale_of(group) * p_.x_scales[group * p_.x_scales_stride + token]);
        } else {
          sums[t] += value * scale_of(group) * to_float(x[input]);
        }
      }
    }

    Results results;
#pragma unroll
    for (int t = 0; t < plain_tokens; ++t) {
      if constexpr (Config::integer) {
        results[t] = __reduce_add_sync(all_lanes, sums[t]) *
                     p_.x_scales[min(first_token_ + t, p_.x.rows - 1LL)] * scale_of(0);
      } else {
        results[t] = group_sum<warp_size>(sums[t]);
      }
      if constexpr (Config::bias) results[t] += to_float(static_cast<const T*>(p_.output.bias)[layer_row]);
    }
    return results;
  }

  const QuantLinearParams& p_;
  int feature_;
  i64 first_token_;
};

}  // namespace kjit::device

extern "C" __global__ void quant_linear_plain(
    const __grid_constant__ kjit::device::QuantLinearParams params) {
  kjit::device::PlainQuantLinear<Config>{params}.run();
}
