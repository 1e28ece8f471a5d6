#pragma once

#include <kjit/ops/latent_attention.hpp>

#include "ops/attention/prefill_attention.hpp"

namespace kjit::ops {

/// It is `prefill_attention` with one KV head, and a kernel of its own.
template <>
struct Definition<LatentAttentionSpec> {
  using Spec = LatentAttentionSpec;
  using Prefill = Definition<PrefillAttentionSpec>;

  static constexpr std::string_view name = "latent_attention";
  static constexpr std::string_view summary =
      "attention of all heads over one paged latent, as key and as value";
  static constexpr auto kernels = std::to_array({Prefill::kernels[0], Prefill::kernels[1], name});

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16 or f16");
    visit("heads", spec.heads, "1 to 1024");
    visit("latent_dim", spec.latent_dim, "a multiple of 128, up to 512");
    visit("rotary_dim", spec.rotary_dim, "the rest of a key: a multiple of 8, up to 64");
    visit("page_size", spec.page_size, "a power of two");
    visit("scale", spec.scale, "of the scores");
    visit("batch_invariant", spec.batch_invariant, "a sequence gets the same bits whatever shares its batch");
    visit("first_key", spec.first_key, "earlier keys are hidden from all but their own token");
  }

  static void tuning_fields(auto& tuning, auto& visit) {
    visit("shares", tuning.shares, "of a batch's keys, for each multiprocessor: 1 to 4");
  }

  KJIT_ARGUMENTS(query, cache, output, offsets, lengths, page_table, lse, workspace);

  struct Plan {
    Spec spec;
    Prefill::Plan prefill;
  };

  static Prefill::Spec as_prefill(const Spec& spec);

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan) { return Prefill::program(plan.prefill); }
  static Prefill::Call bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates() { return {{1}, {2}, {4}}; }

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"tokens", 5}, {"cached", 300}, {"batch", 3}}; }
  static std::vector<Sizes> bench_sizes() {
    return {{{"tokens", 1}, {"cached", 4095}, {"batch", 1}},
            {{"tokens", 1}, {"cached", 4095}, {"batch", 128}}};
  }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
