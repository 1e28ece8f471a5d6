#pragma once

#include <optional>

#include <kjit/core/named_tensors.hpp>
#include <kjit/ops/op.hpp>

namespace kjit {

/// How a layer's product is cut up. What is 0 or unset is chosen for each call, from its row count.
struct TileTuning {
  std::optional<int> tile_features{};  ///< Weight rows in a tile: 64, 128 or, in `linear` on sm_90a, 192.
  std::optional<int> tile_rows{};      ///< The most rows of x in a tile: a multiple of 8, up to 256.
  std::optional<int> splits{};         ///< Blocks that share a tile's inputs: up to 8 on sm_90a, elsewhere 1.
  std::optional<int> stages{};         ///< The most that shared memory holds: 2 to 24.
};

/// y = x Wᵀ + bias, then a gate or an epilogue, then + residual: all in f32, and rounded once. The same call
/// gives the same bits on every run.
struct KJIT_API LinearSpec {
  using Tuning = TileTuning;

  /// Rows must start on 16 bytes.
  struct Args {
    ConstTensorView x{};         ///< [..., in_features]
    ConstTensorView weight{};    ///< [out_features, in_features]. With a gate, its rows and then the up rows.
    TensorView y{};              ///< [..., out_features], in `output_dtype`.
    ConstTensorView bias{};      ///< One for each row of the weight, if the spec has `bias`.
    ConstTensorView residual{};  ///< If the spec has `residual`: as y, or in `dtype`. It may be y itself.
    NamedInputs inputs{};
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int in_features = 0;        ///< A multiple of 8.
  int out_features = 0;       ///< A multiple of 8.
  bool bias = false;
  bool residual = false;
  bool swiglu = false;                  ///< silu(gate) * up.
  std::optional<DType> output_dtype{};  ///< `dtype`, or f32.
  Tuning tuning{};

  bool geglu = false;            ///< In place of `swiglu`: gelu(gate) * up, with GELU's tanh form.
  bool batch_invariant = false;  ///< A row gets the same bits whatever other rows there are.

  TensorTypes inputs{};
  /// A snippet for what takes the place of `value`, which has had its bias and any gate. It sees `inputs`,
  /// the ints `row` and `column`, and with a gate `gate` and `up`. One that uses just those two implies a
  /// gate.
  std::string epilogue{};

  bool bf12 = false;  ///< `weight` is i32, in the 12 bits in which a Model keeps bf16. No bit of y changes.
};

using Linear = Op<LinearSpec>;

}  // namespace kjit
