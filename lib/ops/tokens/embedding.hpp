#pragma once

#include <kjit/ops/embedding.hpp>

#include "kernels_src/tokens/embedding_params.h"
#include "ops/warp_tuned.hpp"

namespace kjit::ops {

template <>
struct Definition<EmbeddingSpec> : WarpTuned {
  using Spec = EmbeddingSpec;

  static constexpr std::string_view name = "embedding";
  static constexpr std::string_view summary = "each token's row of a table";
  static constexpr auto kernels = std::to_array<std::string_view>({name});

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16, f16 or f32");
    visit("vocabulary", spec.vocabulary, "1 to 1048576");
    visit("hidden", spec.hidden, "a multiple of 8");
    visit("scale", spec.scale, "multiplies each row, once it is rounded to dtype itself");
  }

  KJIT_ARGUMENTS(tokens, table, y);

  struct Plan {
    Spec spec;
    int threads;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Launch<device::EmbeddingParams> bind(const Plan& plan, const Spec::Args& args, const Device& device);

  static std::vector<Sample<Spec>> samples();
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
