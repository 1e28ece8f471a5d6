#pragma once

#include <cstdint>
#include <optional>

#include <kjit/ops/linear.hpp>

namespace kjit {

/// With `two_of_four`, at most two of each four neighbouring weights of a row are not zero.
enum class Sparsity : std::uint8_t { none, two_of_four };

/// What x is multiplied as. If it is rounded, each row has a scale of its own, or for FP8 each group.
enum class Activation : std::uint8_t { floating, int8, int4, fp8 };

/// LinearSpec's layer, where W is integers, FP8 or FP4 times scales, as PackedWeights holds them. With
/// floating activations and groups, each weight is first rounded to `dtype`. Sums are in f32, or exact for
/// integer activations. The same call gives the same bits on every run.
struct KJIT_API QuantLinearSpec {
  using Tuning = TileTuning;

  /// Rows must start on 16 bytes; y and the bias need not unless `out_features` is a multiple of 8.
  struct Args {
    ConstTensorView x{};       ///< [..., in_features]. For FP8 activations it may already be e4m3.
    ConstTensorView weight{};  ///< From PackedWeights of the same format.
    ConstTensorView scales{};  ///< Likewise.
    TensorView y{};            ///< [..., out_features], in `output_dtype`.
    ConstTensorView bias{};    ///< One for each row of the weights, if the spec has `bias`.
    TensorView workspace{};    ///< To round or reorder x. If it is left out, it comes from the pool.

    ConstTensorView residual{};  ///< As for LinearSpec.
    ConstTensorView zeros{};     ///< From PackedWeights, if the spec has `zero_points`.
    ConstTensorView order{};  ///< If the spec is `reordered`: [in_features] of i32, each weight's place in x.
    ConstTensorView x_scales{};     ///< If x is e4m3: [groups, rows rounded up to 4] of f32.
    ConstTensorView input_scale{};  ///< [1] of f32, on which to round all of x, in place of each row's own.
    NamedInputs inputs{};
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int in_features = 0;        ///< A multiple of 32.
  int out_features = 0;
  int bits = 6;  ///< 4, 6 or 8.
  Sparsity sparsity = Sparsity::none;
  int group_size = 128;                          ///< Inputs to a scale: 32, 64, 128, or 0 for a whole row.
  Activation activation = Activation::floating;  ///< The integers need a `group_size` of 0, and int4 4 bits.
  bool bias = false;
  std::optional<DType> output_dtype{};  ///< `dtype`, or f32.
  bool tensor_cores = true;  ///< If not, a plain and slow kernel, which rounds no weight and gives f32.
  Tuning tuning{};

  bool batch_invariant = false;  ///< A row gets the same bits whatever other rows there are.

  // As in LinearSpec. They need `out_features` to be a multiple of 8, and a gate needs `gated` weights.
  bool residual = false;
  bool swiglu = false;
  bool geglu = false;

  bool zero_points = false;  ///< Each group has one, which is taken off its integers. They must be dense.
  bool fp8 = false;          ///< Dense e4m3 weights. A group is 128 inputs of 16 rows, with a scale in f32.
  std::optional<DType> scale_dtype{};  ///< `dtype`, or another that is used whole: bf16, f16 or f32.
  bool reordered = false;  ///< The weights' inputs are not in x's order. It needs floating activations.

  TensorTypes inputs{};
  std::string epilogue{};  ///< As in LinearSpec, after the scales.

  /// Dense e2m1 weights of 4 bits, for bf16: NVFP4 with a `group_size` of 16, and MXFP4 with 32.
  bool fp4 = false;
};

using QuantLinear = Op<QuantLinearSpec>;

}  // namespace kjit
