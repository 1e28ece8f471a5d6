#pragma once

#include <optional>

#include <kjit/ops/quant_linear.hpp>

namespace kjit {

/// y = residual + the sum, over a token's chosen experts in their order, of weight * down(silu(gate x) * up
/// x). Each expert's two layers are LinearSpec's or QuantLinearSpec's, and so round their results to `dtype`.
/// The sum is in f32, and is rounded once. A token gets the same bits whatever other tokens there are.
struct KJIT_API ExpertsSpec {
  using Tuning = TileTuning;  ///< But for its splits.

  /// Rows must start on 16 bytes, and one stride must walk all the experts' rows. Packed weights are each
  /// expert's PackedWeights, stacked along a new first axis; those of `gate_up` are `gated`.
  struct Args {
    ConstTensorView x{};        ///< [tokens, hidden]
    ConstTensorView chosen{};   ///< [tokens, top_k] of i32 or i64. One that is out of range adds nothing.
    ConstTensorView weights{};  ///< [tokens, top_k] of f32.
    ConstTensorView gate_up{};  ///< [experts, 2 * intermediate, hidden]: the gate's rows, then the up rows.
    ConstTensorView down{};     ///< [experts, hidden, intermediate]
    TensorView y{};             ///< [tokens, hidden]
    TensorView workspace{};     ///< Without it, `execute` takes one from the pool.

    ConstTensorView residual{};     ///< Optional: as y. It may be y itself.
    ConstTensorView shared{};       ///< Optional: as y. A shared expert's output, which is added too.
    ConstTensorView shared_gate{};  ///< Optional: [tokens] of f32, whose sigmoid multiplies `shared`.

    ConstTensorView gate_up_scales{};  ///< For packed weights.
    ConstTensorView down_scales{};
    ConstTensorView gate_up_zeros{};  ///< If the spec has `zero_points`.
    ConstTensorView down_zeros{};
    NamedInputs inputs{};

    ConstTensorView gate_up_bias{};  ///< If the spec has `bias`: [experts, rows of that layer], dense.
    ConstTensorView down_bias{};
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int experts = 0;            ///< Up to 1,024.
  int top_k = 0;              ///< Up to 32.
  int hidden = 0;             ///< A multiple of 8, or of 32 for packed weights.
  int intermediate = 0;       ///< Likewise.
  bool geglu = false;         ///< In place of silu: GELU's tanh form.

  std::optional<int> bits{};  ///< For packed weights, which this and the rest describe as in QuantLinearSpec.
  Sparsity sparsity = Sparsity::none;
  int group_size = 128;
  Activation activation = Activation::floating;
  bool zero_points = false;
  bool fp8 = false;
  std::optional<DType> scale_dtype{};
  Tuning tuning{};

  TensorTypes inputs{};
  std::string
      epilogue{};  ///< Of the gated layer, as in LinearSpec. `row` is the token, and it also sees `expert`.

  bool fp4 = false;
  bool bias = false;  ///< Each layer adds one, so the second's is weighted too.
  bool gated = true;  ///< If not, `gate_up` has the up rows alone, and the `epilogue` is their activation.
};

using Experts = Op<ExpertsSpec>;

}  // namespace kjit
