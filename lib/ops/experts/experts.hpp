#pragma once

#include <kjit/ops/experts.hpp>

#include "kernels_src/experts/experts_params.h"
#include "ops/quant/quant_linear.hpp"

namespace kjit::ops {

/// One of an expert's two layers.
struct ExpertLayer {
  /// Throws unless the spec makes such a layer.
  ExpertLayer(const ExpertsSpec& spec, bool is_first);

  /// Of all the experts.
  Dims stacked(const Dims& own) const { return {experts, own[0], own[1]}; }
  Dims weight() const { return stacked(shape ? shape->weight() : Dims{rows(), plain.in_features}); }
  int rows() const { return plain.out_features * (is_gated(plain) ? 2 : 1); }

  std::string name;  // of its weights' argument
  int experts;
  LinearSpec plain;
  std::optional<QuantLinearSpec> packed;
  std::optional<PackedShape> shape;
};

template <>
struct Definition<ExpertsSpec> {
  using Spec = ExpertsSpec;

  static constexpr std::string_view name = "experts";
  static constexpr std::string_view summary = "the weighted sum of each token's chosen MLPs";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16 or f16");
    visit("experts", spec.experts, "1 to 1024");
    visit("top_k", spec.top_k, "experts for each token: 1 to 32");
    visit("hidden", spec.hidden, "a multiple of 8, or of 32 for packed weights");
    visit("intermediate", spec.intermediate, "of one expert; likewise");
    visit("geglu", spec.geglu, "the tanh form of GELU in place of silu");
    visit("bits", spec.bits, "for packed weights, which the rest describe as for quant_linear");
    visit("sparsity", spec.sparsity, "none, or 2:4 for pruned weights");
    visit("group_size", spec.group_size,
          "inputs to a scale: 32, 64, 128, or 0 for a whole row; for FP4, 16 or 32");
    visit("activation", spec.activation, "float, fp8, int8 or int4");
    visit("zero_points", spec.zero_points, "each group of dense integers has one");
    visit("fp8", spec.fp8, "the weights are dense e4m3, of 8 bits");
    visit("scale_dtype", spec.scale_dtype, "dtype (the default), bf16, f16 or f32");
    epilogue_fields(spec, visit, "C++ for the gated value, from gate, up, value, row, column and expert");
    visit("fp4", spec.fp4, fp4_meaning);
    visit("bias", spec.bias, "add gate_up_bias and down_bias");
    visit("gated", spec.gated, "false for up rows alone, whose activation is the epilogue");
  }

  static void tuning_fields(auto& tuning, auto& visit) { tile_tuning_fields(tuning, visit); }

  KJIT_ARGUMENTS(x, chosen, weights, gate_up, down, y, workspace, residual, shared, shared_gate,
                 gate_up_scales, down_scales, gate_up_zeros, down_zeros, inputs, gate_up_bias, down_bias);

  struct Plan {
    Spec spec;
    std::array<ExpertLayer, 2> layers;
    LayerTiling tiling;  // for its kernels' widths and stages
    InputBinder binder{spec.inputs, {spec.epilogue}};
  };

  struct Call {
    void enqueue(Queue& queue);

    const Plan& plan;
    std::array<device::ExpertLayerParams, 2> layers;
    std::array<LaunchConfig, 2> configs;
    device::ExpertSumParams sum;
    bool sorts;
    void* workspace;
    std::size_t workspace_bytes;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static std::vector<std::string_view> kernels_of(const Plan& plan);
  static Call bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates() {
    return {{64, 0, 0, 0}, {64, 0, 0, 6}, {128, 0, 0, 0}, {128, 128, 0, 0}};
  }

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"tokens", 19}}; }
  static std::vector<Sizes> bench_sizes() {
    return {{{"tokens", 1}}, {{"tokens", 16}}, {{"tokens", 128}}, {{"tokens", 4096}}};
  }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
