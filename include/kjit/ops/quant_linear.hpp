#pragma once

#include <cstdint>
#include <optional>

#include <kjit/ops/linear.hpp>

namespace kjit {

/// With `two_of_four`, at most two of each four neighbouring weights of a row are not zero.
enum class Sparsity : std::uint8_t { none, two_of_four };

/// What x is multiplied as. For the integers, each row is rounded on a scale of its own.
enum class Activation : std::uint8_t { floating, int8, int4 };

/// y = x Wᵀ + bias, where W is integers times scales, as PackedWeights holds them. With floating activations
/// and groups, each weight is first rounded to `dtype`. Sums are in f32, or exact for integer activations.
/// The same call gives the same bits on every run.
struct KJIT_API QuantLinearSpec {
  using Tuning = TileTuning;

  /// Rows must start on 16 bytes; y and the bias need not unless `out_features` is a multiple of 8.
  struct Args {
    ConstTensorView x{};       ///< [..., in_features]
    ConstTensorView weight{};  ///< From PackedWeights of the same bits, sparsity and group size.
    ConstTensorView scales{};  ///< Likewise.
    TensorView y{};            ///< [..., out_features], in `output_dtype`.
    ConstTensorView bias{};    ///< [out_features], if the spec has `bias`.
    TensorView workspace{};    ///< For integer activations. If it is left out, it comes from the pool.
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int in_features = 0;        ///< A multiple of 32.
  int out_features = 0;
  int bits = 6;  ///< 4, 6 or 8.
  Sparsity sparsity = Sparsity::two_of_four;
  int group_size = 128;                          ///< Inputs to a scale: 32, 64, 128, or 0 for a whole row.
  Activation activation = Activation::floating;  ///< The integers need a `group_size` of 0, and int4 4 bits.
  bool bias = false;
  std::optional<DType> output_dtype{};  ///< `dtype`, or f32.
  bool tensor_cores = true;  ///< If not, a plain and slow kernel, which rounds no weight and gives f32.
  Tuning tuning{};

  bool batch_invariant = false;  ///< A row gets the same bits whatever other rows there are.
};

using QuantLinear = Op<QuantLinearSpec>;

}  // namespace kjit
