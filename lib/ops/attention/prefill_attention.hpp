#pragma once

#include <kjit/ops/prefill_attention.hpp>

#include "kernels_src/attention/prefill_attention_params.h"
#include "ops/definition.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

template <>
struct Definition<PrefillAttentionSpec> {
  using Spec = PrefillAttentionSpec;

  static constexpr std::string_view name = "prefill_attention";
  static constexpr std::string_view summary = "causal attention of a sequence's last tokens over its cache";
  static constexpr std::array<std::string_view, 2> kernels{name, "prefill_attention_wide"};

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16 or f16");
    visit("query_heads", spec.query_heads, "a multiple of kv_heads");
    visit("kv_heads", spec.kv_heads, "1 to 4096");
    visit("head_dim", spec.head_dim, "a multiple of 8, up to 256");
    visit("scale", spec.scale, "1 / sqrt(head_dim) by default");
  }

  static void tuning_fields(auto& tuning, auto& visit) {
    visit("tile_tokens", tuning.tile_tokens, "for a block: 64, 128, or 0 to choose per call");
  }

  KJIT_ARGUMENTS(query, key_cache, value_cache, output);

  struct Plan {
    int shared_bytes(int groups) const;

    Spec spec;
    Arch arch;
    int most_groups;
    int tile_keys;
    int stages;
  };

  struct Call {
    void enqueue(Queue& queue);

    LaunchConfig config;
    device::PrefillAttentionParams params;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Call bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates() { return {{0}, {64}, {128}}; }

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"tokens", 77}, {"cached", 45}}; }
  static std::vector<Sizes> bench_sizes() {
    return {{{"tokens", 520}, {"cached", 0}}, {{"tokens", 2048}, {"cached", 6144}}};
  }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
