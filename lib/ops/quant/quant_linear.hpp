#pragma once

#include <kjit/ops/quant_linear.hpp>

#include "kernels_src/quant/quant_linear_params.h"
#include "ops/matrix/layer_tiling.hpp"
#include "ops/problem.hpp"
#include "ops/quant/packed_shape.hpp"

namespace kjit::ops {

constexpr int largest_activation(Activation activation) {
  return activation == Activation::int4 ? 7 : activation == Activation::fp8 ? 448 : 127;
}

/// What a call takes to round or reorder so many rows.
std::size_t preparation_bytes(const QuantLinearSpec& spec, std::int64_t rows);

constexpr bool is_rounded(const QuantLinearSpec& spec) { return spec.activation != Activation::floating; }
constexpr bool is_integer(const QuantLinearSpec& spec) {
  return is_rounded(spec) && spec.activation != Activation::fp8;
}

inline constexpr const char* fp4_meaning =
    "the weights are dense e2m1, of 4 bits: NVFP4 in groups of 16, or MXFP4 in 32";

struct PackedArrays {
  ConstTensorView weight;
  ConstTensorView scales;
  ConstTensorView zeros;
};

/// With a `stack`, each array has so many along a first axis, and the others' names start with the weight's.
device::PackedOperand require_packed(TensorChecker& check, const PackedShape& shape,
                                     const PackedArrays& arrays, const std::string& name = "weight",
                                     std::optional<int> stack = {});

/// What the kernels need of a checked spec.
Config packed_config(const QuantLinearSpec& spec, Arch arch);

/// Launches `quantize_rows` into `memory`, and fills in where the rows and their scales lie.
void prepare_rows(Queue& queue, std::size_t kernel, device::PrepareParams& params, int rows, int row_bytes,
                  void* memory);

/// For a reference: [rows, inputs], with all scales applied.
std::vector<double> scaled_weights(const QuantLinearSpec& spec, const Inputs& inputs);

template <>
struct Definition<QuantLinearSpec> {
  using Spec = QuantLinearSpec;

  static constexpr std::string_view name = "quant_linear";
  static constexpr std::string_view summary =
      "linear, for packed weights: FP8, FP4, or integers of 4, 6 or 8 bits, dense or 2:4";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16 or f16");
    visit("in_features", spec.in_features, "a multiple of 32");
    visit("out_features", spec.out_features, "any count");
    weight_format_fields(spec, visit);
    visit("activation", spec.activation,
          "float; fp8 for FP8 weights; or, with a group_size of 0, int8, or int4 for 4 bits");
    visit("bias", spec.bias, "add bias to the product");
    visit("output_dtype", spec.output_dtype, "dtype (the default) or f32");
    visit("tensor_cores", spec.tensor_cores, "false for a plain, slow kernel with f32 output");
    visit("batch_invariant", spec.batch_invariant, "a row gets the same bits whatever other rows there are");
    visit("residual", spec.residual, "add residual last");
    visit("swiglu", spec.swiglu, "for gated weights; gives silu(gate) * up");
    visit("geglu", spec.geglu, "as swiglu, with the tanh form of GELU");
    visit("zero_points", spec.zero_points, "each group of dense integers has one");
    visit("fp8", spec.fp8, "the weights are dense e4m3, of 8 bits");
    visit("scale_dtype", spec.scale_dtype, "dtype (the default), bf16, f16 or f32");
    visit("reordered", spec.reordered, "order gives each weight's place in x");
    epilogue_fields(spec, visit, epilogue_meaning);
    visit("fp4", spec.fp4, fp4_meaning);
  }

  /// Stored tuning's ids leave out a sparsity of 2:4.
  static Spec left_out_of_id() { return {.sparsity = Sparsity::two_of_four}; }

  static void tuning_fields(auto& tuning, auto& visit) { tile_tuning_fields(tuning, visit); }

  KJIT_ARGUMENTS(x, weight, scales, y, bias, workspace, residual, zeros, order, x_scales, input_scale,
                 inputs);

  struct Plan {
    Spec spec;
    PackedShape shape;
    LayerTiling tiling;
    InputBinder binder{spec.inputs, {spec.epilogue}};
  };

  struct Call {
    void enqueue(Queue& queue);

    const Spec& spec;
    std::size_t kernel;
    LaunchConfig config;
    device::QuantLinearParams params;
    device::PrepareParams preparation;
    void* workspace;
    std::size_t workspace_bytes;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static std::vector<std::string_view> kernels_of(const Plan& plan);
  static Call bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates() { return tile_candidates(); }

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"rows", 16}}; }
  static std::vector<Sizes> bench_sizes() { return layer_bench_sizes(); }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);

  static Spec plain(Spec spec) {
    spec.tensor_cores = false;
    spec.output_dtype.reset();
    return spec;
  }
};

}  // namespace kjit::ops
