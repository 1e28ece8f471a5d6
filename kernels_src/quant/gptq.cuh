// GPTQ's own kernels; cuSOLVER and cuBLAS do the rest.
//
// The method is usually stated with U, where H⁻¹ = UᵀU. But H = RRᵀ for R = U⁻¹, so R is the Cholesky factor
// of H with its axes reversed. With the errors D = W - Ŵ of the columns before a panel P, the weights that
// the method would have updated so far are W_P + D R_{<P,P} U_PP. Only R's diagonal blocks are ever inverted.

#include "../common/reduce.cuh"
#include "gptq_params.h"
#include "unpack.cuh"

namespace kjit::device {

using Quad = Array<float, 4>;

inline int row_of_warp() { return blockIdx.x * (gptq_threads / warp_size) + threadIdx.x / warp_size; }

inline float weight_at(const GptqParams& p, int row, int column) {
  const auto* weight = static_cast<const Config::Weight*>(p.weight);
  return column < p.columns ? to_float(weight[row * p.weight_stride + column]) : 0;
}

/// Over the warp. As integers, NaN is the largest.
inline float largest_in_warp(u32 magnitude) {
  return __uint_as_float(__reduce_max_sync(all_lanes, magnitude));
}
inline u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

/// A warp rounds one row of a panel, and each thread holds four neighbouring weights.
class PanelRow {
  using T = Config::Element;
  KJIT_CONSTANT int most = layout_of<Config>().offset() - 1;

 public:
  PanelRow(const GptqParams& p, int panel, int row)
      : p_{p},
        row_{row},
        column_{panel * gptq_panel + 4 * lane()},
        inverse_{p.inverses + panel * gptq_panel * gptq_panel} {}

  void round() {
    Quad original;
    Quad carried{};
    for (int i = 0; i < 4; ++i) {
      weights_[i] = original[i] = weight_at(p_, row_, column_ + i);
      if (column_ >= gptq_panel) carried[i] = p_.carried[(row_ + 1LL) * p_.padded - 1 - column_ - i];
    }
    for (int owner = 0; owner < warp_size; ++owner) spread(owner, carried);

    Rounded own;
    for (int owner = 0; owner < warp_size; ++owner) {
      const int group_lanes = Config::group_size == 0 ? warp_size : Config::group_size / 4;
      if (owner % group_lanes == 0) choose_scale({owner, owner + group_lanes});
      const Rounded rounded = round_own_four();
      if (owner == lane()) own = rounded;
      spread(owner, rounded.feedback);
    }
    for (int i = 0; i < 4; ++i) {
      p_.integers[i64{row_} * p_.padded + column_ + i] = static_cast<i8>(own.integers[i]);
      p_.errors[(row_ + 1) * gptq_panel - 1 - 4 * lane() - i] = original[i] - own.integers[i] * own.scale;
    }
  }

 private:
  struct Rounded {
    Quad integers;
    Quad feedback;
    float scale;
  };

  static int lane() { return lane_index(); }

  /// The thread's four columns of a row of U.
  Quad inverse_row(int index) const {
    const float4 four = __ldg(reinterpret_cast<const float4*>(inverse_ + index * gptq_panel) + lane());
    return {four.x, four.y, four.z, four.w};
  }

  static void add_multiple(Quad& sum, float factor, const Quad& row) {
    for (int i = 0; i < 4; ++i) sum[i] += factor * row[i];
  }

  /// Adds the owner's four rows of U, each times one of its factors.
  void spread(int owner, const Quad& factors) {
    for (int i = 0; i < 4; ++i)
      add_multiple(weights_, __shfl_sync(all_lanes, factors[i], owner), inverse_row(4 * owner + i));
  }

  /// A group's scale comes from its weights as they now are, and a whole row's from the original ones.
  void choose_scale(Range lanes) {
    u32 own = 0;
    for (int i = 0; i < 4; ++i) own = max(own, lanes.holds(lane()) ? magnitude_bits(weights_[i]) : 0);
    const T scale = from_float<T>((Config::group_size == 0 ? p_.largest[row_] : largest_in_warp(own)) / most);
    scale_ = to_float(scale);
    if (lane() != lanes.begin || column_ >= p_.columns) return;
    constexpr WeightLayout layout = layout_of<Config>();
    const i64 scale_row = i64{row_} / group_rows * layout.groups(p_.columns) + layout.group_of(column_);
    p_.scales[scale_row * group_rows + row_ % group_rows] = scale.bits;
  }

  /// All threads do this in each turn, and the owner's result counts.
  Rounded round_own_four() const {
    Quad weights = weights_;
    Array<Quad, 4> rows;
    Quad cost_of_pruning;
    for (int i = 0; i < 4; ++i) {
      rows[i] = inverse_row(4 * lane() + i);
      cost_of_pruning[i] = fabsf(__fdividef(weights[i], rows[i][i]));
    }
    const u32 kept = Config::sparse ? largest_two(cost_of_pruning.values) : 0b1111;
    Rounded rounded{.scale = scale_};
    for (int i = 0; i < 4; ++i) {
      if ((kept >> i & 1) != 0 && scale_ > 0)
        rounded.integers[i] = fminf(fmaxf(rintf(weights[i] / scale_), -most - 1), most);
      rounded.feedback[i] = __fdividef(rounded.integers[i] * scale_ - weights[i], rows[i][i]);
      add_multiple(weights, rounded.feedback[i], rows[i]);
    }
    return rounded;
  }

  const GptqParams& p_;
  int row_;
  int column_;
  const float* inverse_;
  Quad weights_;
  float scale_;
};

extern "C" __global__ void gptq_largest(const GptqParams p) {
  const int row = row_of_warp();
  if (row >= p.rows) return;
  u32 own = 0;
  for (int column = lane_index(); column < p.columns; column += warp_size)
    own = max(own, magnitude_bits(weight_at(p, row, column)));
  p.largest[row] = largest_in_warp(own);
}

/// One block.
extern "C" __global__ void gptq_mean_diagonal(const GptqParams p, float* mean) {
  __shared__ float scratch[gptq_threads];
  float sum = 0;
  for (int i = threadIdx.x; i < p.columns; i += gptq_threads)
    sum += p.factor[i * (p.padded + 1LL)] / p.columns;
  *mean = group_sum<gptq_threads>(sum, scratch);
}

/// Scales H to a mean diagonal of 1, pads it, damps it and reverses its axes. A block takes two rows.
extern "C" __global__ void gptq_prepare(const GptqParams p, float mean, float damping, int* first_bad_row) {
  const auto place = [&](int row, int column) -> float& { return p.factor[i64{row} * p.padded + column]; };
  const auto prepared = [&](int row, int column) {
    const float value = max(row, column) < p.columns ? place(row, column) / mean : 0;
    if (!isfinite(value)) atomicMin(first_bad_row, row);
    return row == column ? value + damping : value;
  };
  const int row = blockIdx.x;
  const int last = p.padded - 1;
  for (int column = threadIdx.x; column <= last; column += gptq_threads) {
    const float upper = prepared(row, column);
    place(row, column) = prepared(last - row, last - column);
    place(last - row, last - column) = upper;
  }
}

/// A block for each panel, and a thread for each column of its U. cuSOLVER does not report every
/// pivot that fails, so this looks at them too.
extern "C" __global__ void gptq_invert(const GptqParams p, int* failed) {
  const i64 corner = p.padded - 1 - blockIdx.x * gptq_panel;
  const auto r = [&](int i, int j) { return __ldg(p.factor + (corner - j) * p.padded + corner - i); };
  float* column = p.inverses + blockIdx.x * gptq_panel * gptq_panel + threadIdx.x;
  for (int i = gptq_panel - 1; i >= 0; --i) {
    float rest = i == threadIdx.x ? 1 : 0;
    for (int k = i + 1; k < gptq_panel; ++k) rest -= r(i, k) * column[k * gptq_panel];
    column[i * gptq_panel] = rest / r(i, i);
    if (!(r(i, i) > 0) || !isfinite(rest)) *failed = 1;
  }
}

extern "C" __global__ void gptq_round(const __grid_constant__ GptqParams p, int panel) {
  if (row_of_warp() < p.rows) PanelRow{p, panel, row_of_warp()}.round();
}

/// A block for each block of each tile.
extern "C" __global__ void gptq_pack(const GptqParams p) {
  constexpr WeightLayout layout = layout_of<Config>();
  const i8* integers = p.integers + i64{blockIdx.y} * group_rows * p.padded + blockIdx.x * block_inputs;
  u32* block = p.words + (i64{blockIdx.y} * gridDim.x + blockIdx.x) * layout.block_words();
  layout.pack(block + threadIdx.x * layout.thread_words(), threadIdx.x,
              [&](int row, int input) { return __ldg(integers + row * p.padded + input); });
}

}  // namespace kjit::device
