#pragma once

#include <kjit/ops/linear.hpp>

#include "kernels_src/matrix/bf12.h"
#include "kernels_src/matrix/linear_params.h"
#include "ops/matrix/layer_tiling.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

/// Of i32, for a matrix of so many rows and inputs.
inline Dims bf12_shape(std::int64_t rows, std::int64_t inputs) {
  return {rows / device::Bf12::rows,
          device::Bf12::strip_bytes(static_cast<int>(inputs / device::Bf12::inputs)) / 4};
}

template <>
struct Definition<LinearSpec> {
  using Spec = LinearSpec;

  static constexpr std::string_view name = "linear";
  static constexpr std::string_view summary =
      "y = x W^T, with bias, SwiGLU, GeGLU or your own epilogue, and residual";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16 or f16");
    visit("in_features", spec.in_features, "a multiple of 8");
    visit("out_features", spec.out_features, "a multiple of 8");
    visit("bias", spec.bias, "add bias to the product");
    visit("residual", spec.residual, "add residual last");
    visit("swiglu", spec.swiglu, "weight holds gate rows, then up rows; gives silu(gate) * up");
    visit("output_dtype", spec.output_dtype, "dtype (the default) or f32");
    visit("geglu", spec.geglu, "as swiglu, with the tanh form of GELU");
    visit("batch_invariant", spec.batch_invariant, "a row gets the same bits whatever other rows there are");
    epilogue_fields(spec, visit, epilogue_meaning);
    visit("bf12", spec.bf12, "weight is bf16 in 12 bits, as a model keeps it");
  }

  static void tuning_fields(auto& tuning, auto& visit) { tile_tuning_fields(tuning, visit); }

  KJIT_ARGUMENTS(x, weight, y, bias, residual, inputs);

  struct Plan {
    Spec spec;
    LayerTiling tiling;
    InputBinder binder{spec.inputs, {spec.epilogue}};
  };

  struct Call {
    void enqueue(Queue& queue);

    std::size_t kernel;
    LaunchConfig config;
    device::LinearParams params;
    bool bf12;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static std::vector<std::string_view> kernels_of(const Plan& plan);
  static Call bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates() { return tile_candidates(); }

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"rows", 19}}; }
  static std::vector<Sizes> bench_sizes() { return layer_bench_sizes(); }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
