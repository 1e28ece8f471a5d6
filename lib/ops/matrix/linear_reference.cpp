#include <cmath>

#include "ops/matrix/dot.hpp"
#include "ops/matrix/epilogue_reference.hpp"
#include "ops/matrix/linear.hpp"

namespace kjit::ops {

using Self = Definition<LinearSpec>;

std::vector<Sample<LinearSpec>> Self::samples() {
  using enum DType;
  return {
      {{.in_features = 4096, .out_features = 4096}, {{"rows", 3}}},
      {{.dtype = f16, .in_features = 200, .out_features = 328, .bias = true, .residual = true},
       {{"rows", 530}}},
      {{.in_features = 1032, .out_features = 104, .bias = true, .swiglu = true, .output_dtype = f32},
       {{"rows", 77}}},
      {{.in_features = 520, .out_features = 72, .output_dtype = f32, .geglu = true, .batch_invariant = true},
       {{"rows", 40}}},
      {{.in_features = 136,
        .out_features = 200,
        .bias = true,
        .residual = true,
        .inputs = {{"share", bf16}, {"shift", f32}},
        .epilogue = "gelu(value - shift[column]) * share[row]"},
       {{"rows", 300}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const std::int64_t rows = sizes.at("rows");
  const int weight_rows = spec.out_features * (is_gated(spec) ? 2 : 1);
  const auto weight = [scale = 1 / std::sqrt(spec.in_features)](std::int64_t /*index*/, double noise) {
    return scale * noise;
  };
  Problem problem{.operands = {{"x", spec.dtype, {rows, spec.in_features}, activation},
                               {"weight", spec.dtype, {weight_rows, spec.in_features}, weight}},
                  .aligned_only = true};
  add_epilogue_operands(problem, spec, rows);
  problem.work = {bytes_of(problem.operands),
                  2.0 * static_cast<double>(rows) * weight_rows * spec.in_features};
  add_snippet_inputs(problem, spec.inputs, std::max<std::int64_t>(rows, spec.out_features), true);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  return finish_layer(multiply_rows(inputs.at("x"), inputs.at("weight"), spec.in_features,
                                    tensor_core_roundings(spec.in_features)),
                      spec, inputs);
}

}  // namespace kjit::ops
