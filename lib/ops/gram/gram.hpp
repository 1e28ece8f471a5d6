#pragma once

#include <kjit/ops/gram.hpp>

#include "kernels_src/gram/gram_params.h"
#include "ops/matrix/product.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

inline constexpr std::int64_t max_gram_rows = std::int64_t{1} << 60;

constexpr std::int64_t packed_elements(std::int64_t columns) { return columns * (columns + 1) / 2; }

template <>
struct Definition<GramSpec> {
  using Spec = GramSpec;

  static constexpr std::string_view name = "gram";
  static constexpr std::string_view summary = "H += X^T X, on the packed upper triangle";
  static constexpr auto kernels =
      std::to_array<std::string_view>({name, "gram_prepare", "gram_expand", "gram_diagonal", "gram_merge"});
  enum KernelIndex : std::size_t {
    product_kernel,
    prepare_kernel,
    expand_kernel,
    diagonal_kernel,
    merge_kernel
  };

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "of x: bf16, f16 or f32");
    visit("columns", spec.columns, "1 to 1048576");
  }

  static void tuning_fields(auto& tuning, auto& visit) {
    visit("stages", tuning.stages, "of 64 rows each: 2 to 6");
    visit("splits", tuning.splits, "the most blocks that share a tile's rows: 1 to 8");
  }

  KJIT_ARGUMENTS(x, packed, workspace);

  struct Plan {
    Spec spec;
    Arch arch;
  };

  /// X goes through in slabs of rows, so that the workspace has a bound.
  struct Call {
    device::Schedule schedule(int operand_rows) const;
    void enqueue(Queue& queue) const;

    Plan plan;
    int multiprocessors;
    const std::byte* x;
    FlatRows rows;
    int slab_rows;
    float* packed;
    void* workspace;
    std::size_t workspace_bytes;  // 0 if tensor cores can take X as it is
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Call bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates();

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"rows", 150}}; }
  static std::vector<Sizes> bench_sizes() { return {{{"rows", 2048}}, {{"rows", 8192}}}; }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
