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

inline Config::Weight& weight_of(const GptqParams& p, int row, int input) {
  return static_cast<Config::Weight*>(p.weight)[row * p.weight_stride + input];
}

/// What is to be rounded.
inline float target_at(const GptqParams& p, int row, int input) {
  return to_float(weight_of(p, row, input)) +
         (p.shift != nullptr ? p.shift[i64{row} * p.columns + input] : 0);
}

inline i64 grid_index(const GptqParams& p, int row, int input) {
  return i64{row} * layout_of<Config>().groups(p.columns) + layout_of<Config>().group_of(input);
}

/// The weights that a group's numbers can stand for.
struct Grid {
  KJIT_CONSTANT float most = element_of(type_of<Config>).largest;

  static float row_scale(const GptqParams& p) {
    return type_of<Config> == WeightType::nvfp4 ? p.row_scale : 1;
  }

  static Grid with_step(const GptqParams& p, float step) {
    if constexpr (type_of<Config> == WeightType::nvfp4) {
      return {e4m3_value(e4m3_bits(step / p.row_scale)) * p.row_scale, 0};
    } else if constexpr (type_of<Config> == WeightType::mxfp4) {
      return {fminf(ldexpf(1, static_cast<int>(fmaxf(rintf(log2f(step)), -120))), float{largest_mxfp4_scale}),
              0};
    } else {
      return {to_float(from_float<Either<is_fp4(type_of<Config>), float, Config::Scale>>(step)), 0};
    }
  }

  /// What a thread of the search tries, over the step that just holds the largest weight. FP4's values are
  /// far apart at the top, so a wider grid may be better too.
  static float share_of(int lane, float steps) {
    return is_fp4(type_of<Config>) ? 0.7F + 0.03F * lane
                                   : 1 - (is_integer(type_of<Config>) ? 0.2F / steps : 0) * lane;
  }

  static int stored(float number) {
    return is_fp4(type_of<Config>)       ? fp4_code(number)
           : is_integer(type_of<Config>) ? static_cast<int>(number)
                                         : e4m3_bits(number);
  }

  float nearest(float weight) const {
    if (!(scale > 0)) return zero;
    if constexpr (type_of<Config> == WeightType::e4m3) return e4m3_value(e4m3_bits(weight / scale));
    if constexpr (is_fp4(type_of<Config>)) return fp4_value(fp4_code(weight / scale));
    return fminf(fmaxf(rintf(weight / scale) + zero, -most - 1), most);
  }

  float weight_of(float number) const { return (number - zero) * scale; }

  float scale;
  float zero;
};

/// Over the warp. As integers, NaN is the largest.
inline float largest_in_warp(u32 magnitude) {
  return __uint_as_float(__reduce_max_sync(all_lanes, magnitude));
}
inline u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

/// A warp rounds one row of a panel, and each thread holds four neighbouring columns.
class PanelRow {
 public:
  PanelRow(const GptqParams& p, int panel, int row)
      : p_{p},
        row_{row},
        column_{panel * gptq_panel + 4 * lane()},
        inside_{column_ < p.columns},
        inverse_{p.inverses + panel * gptq_panel * gptq_panel} {}

  void round() {
    Array<int, 4> inputs{};
    Quad original{};
    Quad carried{};
    for (int i = 0; i < 4 && inside_; ++i) {
      inputs[i] = p_.order[column_ + i];
      weights_[i] = original[i] = target_at(p_, row_, inputs[i]);
      if (column_ >= gptq_panel) carried[i] = p_.carried[(row_ + 1LL) * p_.padded - 1 - column_ - i];
      const i64 grid = grid_index(p_, row_, inputs[i]);
      if (Config::searched)
        grids_[i] = {p_.scales[grid] * Grid::row_scale(p_),
                     static_cast<float>(Config::zero_points ? p_.zeros[grid] : 0)};
    }
    for (int owner = 0; owner < warp_size; ++owner) spread(owner, carried);

    Rounded own;
    for (int owner = 0; owner < warp_size; ++owner) {
      const int group_lanes = Config::group_size == 0 ? warp_size : Config::group_size / 4;
      if (!Config::searched && owner % group_lanes == 0) choose_scale({owner, owner + group_lanes});
      const Rounded rounded = round_own_four();
      if (owner == lane()) own = rounded;
      spread(owner, rounded.feedback);
    }
    for (int i = 0; i < 4; ++i) {
      p_.errors[(row_ + 1) * gptq_panel - 1 - 4 * lane() - i] = original[i] - own.weights[i];
      if (!inside_) continue;
      p_.integers[i64{row_} * p_.columns + inputs[i]] = Grid::stored(own.numbers[i]);
      if (p_.overwrites) weight_of(p_, row_, inputs[i]) = from_float<Config::Weight>(own.weights[i]);
    }
  }

 private:
  struct Rounded {
    Quad numbers;
    Quad weights;
    Quad feedback;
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
    const Grid grid =
        Grid::with_step(p_, (Config::group_size == 0 ? p_.largest[row_] : largest_in_warp(own)) / Grid::most);
    grids_ = {grid, grid, grid, grid};
    if (lane() == lanes.begin && inside_) p_.scales[grid_index(p_, row_, column_)] = grid.scale;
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
    Rounded rounded;
    for (int i = 0; i < 4; ++i) {
      rounded.numbers[i] = (kept >> i & 1) != 0 ? grids_[i].nearest(weights[i]) : 0;
      rounded.weights[i] = grids_[i].weight_of(rounded.numbers[i]);
      rounded.feedback[i] = __fdividef(rounded.weights[i] - weights[i], rows[i][i]);
      add_multiple(weights, rounded.feedback[i], rows[i]);
    }
    return rounded;
  }

  const GptqParams& p_;
  int row_;
  int column_;
  bool inside_;
  const float* inverse_;
  Quad weights_{};
  Array<Grid, 4> grids_{};
};

extern "C" __global__ void gptq_largest(const GptqParams p) {
  const int row = row_of_warp();
  if (row >= p.rows) return;
  u32 own = 0;
  for (int column = lane_index(); column < p.columns; column += warp_size)
    own = max(own, magnitude_bits(target_at(p, row, column)));
  p.largest[row] = largest_in_warp(own);
}

/// A warp for each group of each row. Each thread tries a grid that is a fifth of a step narrower than the
/// last one's, at a few zero points, and the least weighted error wins.
extern "C" __global__ void gptq_search(const GptqParams p) {
  constexpr float steps = 2 * Grid::most + 1;
  const int row = row_of_warp();
  if (row >= p.rows) return;
  const int first = blockIdx.y * Config::group_size;
  const int end = Config::group_size == 0 ? p.columns : min(first + Config::group_size, p.columns);
  float above = 0;
  float below = 0;
  for (int input = first + lane_index(); input < end; input += warp_size) {
    above = fmaxf(above, target_at(p, row, input));
    below = fmaxf(below, -target_at(p, row, input));
  }
  above = across_lanes<1, warp_size>(above, Larger{});
  below = across_lanes<1, warp_size>(below, Larger{});

  const float whole = Config::zero_points ? (above + below) / steps : fmaxf(above, below) / Grid::most;
  Array<Grid, Config::zero_points ? 3 : 1> grids;
  for (int i = 0; i < grids.size; ++i) {
    grids[i] = Grid::with_step(p, whole * Grid::share_of(lane_index(), steps));
    if (Config::zero_points && whole > 0)
      grids[i].zero = fminf(fmaxf(rintf(below / whole) + i - 1, 0), steps) - Grid::most - 1;
  }
  Array<float, grids.size> errors{};
  constexpr int lanes = Config::group_size == 0 ? warp_size : smaller(Config::group_size, warp_size);
  for (int start = first; start < end; start += lanes) {
    const float own_weight = target_at(p, row, start + lane_index() % lanes);
    const float own_importance = p.importance[start + lane_index() % lanes];
    for (int lane = 0; lane < lanes; ++lane) {
      const float weight = __shfl_sync(all_lanes, own_weight, lane);
      const float importance = __shfl_sync(all_lanes, own_importance, lane);
      for (int i = 0; i < grids.size; ++i) {
        const float error = weight - grids[i].weight_of(grids[i].nearest(weight));
        errors[i] += importance * error * error;
      }
    }
  }

  for (int i = 1; i < grids.size; ++i) {
    if (errors[i] < errors[0]) grids[0] = grids[i];
    errors[0] = fminf(errors[0], errors[i]);
  }
  const u32 bits = magnitude_bits(errors[0]);
  if (lane_index() != __ffs(__ballot_sync(all_lanes, bits == __reduce_min_sync(all_lanes, bits))) - 1) return;
  p.scales[grid_index(p, row, first)] = grids[0].scale / Grid::row_scale(p);
  if (Config::zero_points) p.zeros[grid_index(p, row, first)] = static_cast<i8>(grids[0].zero);
}

extern "C" __global__ void gptq_diagonal(const GptqParams p, const float* matrix, float* diagonal) {
  const int index = blockIdx.x * gptq_threads + threadIdx.x;
  if (index < p.padded) diagonal[index] = matrix[index * (p.padded + 1LL)];
}

/// Scales H to a mean diagonal of 1, orders it, pads it, damps it and reverses its axes. A block takes two
/// rows, so H may be the factor itself if its order stays.
extern "C" __global__ void gptq_prepare(const GptqParams p, const float* h, float mean, float damping,
                                        int* first_bad_row) {
  const auto place = [&](int row, int column) -> float& { return p.factor[i64{row} * p.padded + column]; };
  const auto prepared = [&](int row, int column) {
    const float value =
        max(row, column) < p.columns ? h[i64{p.order[row]} * p.padded + p.order[column]] / mean : 0;
    if (!isfinite(value)) atomicMin(first_bad_row, p.order[row]);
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

// A block for each row. These lend `carried` to cuBLAS, before the rounding needs it.

extern "C" __global__ void gptq_widen(const GptqParams p) {
  for (int input = threadIdx.x; input < p.columns; input += gptq_threads)
    p.carried[i64{blockIdx.x} * p.padded + input] = to_float(weight_of(p, blockIdx.x, input));
}

extern "C" __global__ void gptq_order_shift(const GptqParams p, float factor) {
  for (int column = threadIdx.x; column < p.padded; column += gptq_threads) {
    p.carried[(blockIdx.x + 1LL) * p.padded - 1 - column] =
        column < p.columns ? factor * p.shift[i64{blockIdx.x} * p.columns + p.order[column]] : 0;
  }
}

extern "C" __global__ void gptq_restore_shift(const GptqParams p) {
  for (int column = threadIdx.x; column < p.columns; column += gptq_threads)
    p.shift[i64{blockIdx.x} * p.columns + p.order[column]] =
        p.carried[(blockIdx.x + 1LL) * p.padded - 1 - column];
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

}  // namespace kjit::device
