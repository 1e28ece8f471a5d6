#pragma once

#include <kjit/ops/decode_attention.hpp>
#include <kjit/runtime/device.hpp>

#include "kernels_src/attention/decode_attention_params.h"
#include "ops/definition.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

template <>
struct Definition<DecodeAttentionSpec> {
  using Spec = DecodeAttentionSpec;

  static constexpr std::string_view name = "decode_attention";
  static constexpr std::array<std::string_view, 2> kernels{name, "decode_attention_merge"};
  static constexpr std::string_view summary = "softmax(q K^T * scale) V, for one query token a sequence";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16 or f16");
    visit("query_heads", spec.query_heads, "a multiple of kv_heads");
    visit("kv_heads", spec.kv_heads, "1 to 4096");
    visit("head_dim", spec.head_dim, "a multiple of 8, up to 256");
    visit("page_size", spec.page_size, "a power of two, or 0 for a contiguous cache");
    visit("scale", spec.scale, "1 / sqrt(head_dim) by default");
    visit("window", spec.window, "attend to this many last keys; 0 for all");
    visit("soft_cap", spec.soft_cap, "a scaled score s becomes soft_cap * tanh(s / soft_cap); 0 for none");
    visit("cache_dtype", spec.cache_dtype, "dtype, or e4m3");
    visit("batch_invariant", spec.batch_invariant, "a sequence gets the same bits whatever shares its batch");
  }

  static void tuning_fields(auto& tuning, auto& visit) {
    visit("warps", tuning.warps, "in a block: 1, 2, 4 or 8");
    visit("stages", tuning.stages, "tiles of 16 keys that each warp has in shared memory: 2 to 8");
    visit("blocks_per_sm", tuning.blocks_per_sm, "1 to 8");
    visit("cluster", tuning.cluster, "the most blocks that merge through shared memory: 1 to 16");
  }

  KJIT_ARGUMENTS(query, key_cache, value_cache, output, lengths, page_table, lse, workspace, key_scale,
                 value_scale);

  struct Plan {
    Spec spec;
    int padded_dim;       // what whole loads of matrices cover
    int row_pitch;        // bytes from key to key in shared memory
    int heads_per_block;  // the whole group, if registers allow
    int head_blocks;      // how many blocks cover all heads
    int record_floats;
    int steps_per_unit;  // workers share a batch in whole units
    int unit_keys;
    int shared_bytes;
    int spread_shared_bytes;  // enough that no multiprocessor takes more than its share of blocks
    int most_in_cluster;      // the tuning's, or fewer if the GPU cannot place so many
  };

  static constexpr int tile_keys = 16;
  static constexpr int merge_threads = 256;
  static constexpr int max_keys = 1 << 30;

  /// Blocks may leave parts in the workspace, for the second kernel to merge.
  struct Call {
    void enqueue(Queue& queue);

    LaunchConfig config;
    LaunchConfig merge_config;  // an empty grid if there is nothing to merge
    device::DecodeAttentionParams params;
    std::size_t workspace_bytes;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static void fit_to_gpu(Plan& plan, std::span<const Kernel> loaded);
  static Call bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates();

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"batch", 5}, {"keys", 700}, {"ragged", 0}}; }
  static std::vector<Sizes> bench_sizes() {
    return {{{"batch", 1}, {"keys", 2048}, {"ragged", 0}},
            {{"batch", 1}, {"keys", 32768}, {"ragged", 0}},
            {{"batch", 16}, {"keys", 4096}, {"ragged", 0}}};
  }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
