#pragma once

#include <kjit/runtime/device.hpp>

#include "ops/problem.hpp"
#include "ops/rowwise/body.hpp"

namespace kjit::ops {

template <>
struct Definition<RowwiseSpec> {
  using Spec = RowwiseSpec;

  static constexpr std::string_view name = "rowwise";
  static constexpr std::string_view summary =
      "your own C++ for each element of rows, with sums and maxima along them";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "of y: bf16, f16 or f32");
    visit("width", spec.width, "1 to 16777216");
    visit("inputs", spec.inputs, inputs_meaning);
    visit("outputs", spec.outputs, "further results, which the body assigns to: each name and its dtype");
    visit("body", spec.body,
          "C++ for y, from the inputs, row, column, row_sum, row_mean, row_max and row_min");
  }

  static void tuning_fields(auto& tuning, auto& visit) {
    visit("threads_per_row", tuning.threads_per_row, "a power of two, up to 1024");
  }

  KJIT_ARGUMENTS(y, inputs, outputs);

  struct Plan {
    Spec spec;
    RowBody body;
    int threads;
    InputBinder binder{body.tables, {spec.body}};
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Launch<device::RowwiseParams> bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates() { return {{16}, {32}, {64}, {128}, {256}, {512}, {1024}}; }

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"rows", 11}}; }
  static std::vector<Sizes> bench_sizes() { return {{{"rows", 1}}, {{"rows", 64}}, {{"rows", 8192}}}; }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
