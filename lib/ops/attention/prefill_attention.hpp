#pragma once

#include <kjit/ops/prefill_attention.hpp>

#include "kernels_src/attention/prefill_attention_params.h"
#include "ops/attention/cache.hpp"
#include "ops/definition.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

template <>
struct Definition<PrefillAttentionSpec> {
  using Spec = PrefillAttentionSpec;

  static constexpr std::string_view name = "prefill_attention";
  static constexpr std::string_view summary = "attention of each sequence's last tokens over its cache";
  static constexpr auto kernels = std::to_array<std::string_view>(
      {"prefill_attention_plan", "prefill_attention_merge", name, "prefill_attention_wide"});

  static void fields(auto& spec, auto& visit) {
    attention_fields(spec, visit);
    visit("causal", spec.causal, "false lets a token attend to later keys too");
    visit("value_dim", spec.value_dim, "of the values and the output: a multiple of 8, up to head_dim");
  }

  static void tuning_fields(auto& tuning, auto& visit) {
    visit("tile_tokens", tuning.tile_tokens,
          "a block's rows, each a head of a token: 64, 128, or 0 to choose per call");
  }

  KJIT_ARGUMENTS(query, key_cache, value_cache, output, offsets, lengths, page_table, lse, workspace,
                 key_scale, value_scale, sinks, inputs, row_scales);

  struct Plan {
    int shared_bytes(int groups) const;
    /// Two groups have the same rows, and each half of their outputs.
    bool halved() const { return latent || spec.head_dim > 256; }
    int block_rows(int groups) const { return (halved() ? 1 : groups) * device::group_rows; }
    int head_blocks() const { return spec.query_heads / heads_per_block; }
    /// Two blocks of a cluster share each load of keys.
    bool paired() const { return latent && copy_engine && head_blocks() % 2 == 0; }

    Spec spec;
    Arch arch;
    int heads_per_block;  // of one KV head's group
    int most_groups;
    int tile_keys;
    int piece_keys;  // that always lie in one page
    bool copy_engine;
    int stages;
    bool latent = false;  // the values are the start of the keys, and two groups share each row
    double shares = 2;    // of a batch's keys, for each multiprocessor
    bool masks_by_head = false;
    InputBinder binder{};
  };

  struct Call {
    void enqueue(Queue& queue) {
      enqueue_jobs(queue);
      enqueue_merge(queue);
    }
    void enqueue_jobs(Queue& queue);
    void enqueue_merge(Queue& queue) const;

    const Plan& plan;
    device::PrefillAttentionParams params;
    int groups;
    int blocks;
    void* workspace = nullptr;
    std::size_t workspace_bytes = 0;  // none for one sequence with no mask
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static std::vector<std::string_view> kernels_of(const Plan& plan);
  static Call bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates() { return {{0}, {64}, {128}}; }

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"tokens", 77}, {"cached", 45}, {"batch", 0}}; }
  static std::vector<Sizes> bench_sizes() {
    return {{{"tokens", 520}, {"cached", 0}, {"batch", 0}},
            {{"tokens", 2048}, {"cached", 6144}, {"batch", 0}}};
  }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
