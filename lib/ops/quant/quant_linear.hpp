#pragma once

#include <kjit/ops/quant_linear.hpp>

#include "kernels_src/quant/quant_linear_params.h"
#include "ops/matrix/layer_tiling.hpp"
#include "ops/problem.hpp"
#include "ops/quant/packed_shape.hpp"

namespace kjit::ops {

constexpr int largest_activation(Activation activation) { return activation == Activation::int4 ? 7 : 127; }

template <>
struct Definition<QuantLinearSpec> {
  using Spec = QuantLinearSpec;

  static constexpr std::string_view name = "quant_linear";
  static constexpr std::string_view summary =
      "y = x W^T + bias, for packed weights of 4, 6 or 8 bits, dense or 2:4";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16 or f16");
    visit("in_features", spec.in_features, "a multiple of 32");
    visit("out_features", spec.out_features, "any count");
    weight_format_fields(spec, visit);
    visit("activation", spec.activation, "float; or, with a group_size of 0, int8, or int4 for 4 bits");
    visit("bias", spec.bias, "add bias to the product");
    visit("output_dtype", spec.output_dtype, "dtype (the default) or f32");
    visit("tensor_cores", spec.tensor_cores, "false for a plain, slow kernel with f32 output");
    visit("batch_invariant", spec.batch_invariant, "a row gets the same bits whatever other rows there are");
  }

  static void tuning_fields(auto& tuning, auto& visit) { tile_tuning_fields(tuning, visit); }

  KJIT_ARGUMENTS(x, weight, scales, y, bias, workspace);

  struct Plan {
    bool integer() const { return spec.activation != Activation::floating; }

    Spec spec;
    PackedShape shape;
    LayerTiling tiling;
  };

  struct Call {
    void enqueue(Queue& queue);

    bool integer;
    bool tensor_cores;
    std::size_t kernel;
    LaunchConfig config;
    device::QuantLinearParams params;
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
