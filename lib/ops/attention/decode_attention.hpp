#pragma once

#include <kjit/ops/decode_attention.hpp>
#include <kjit/runtime/device.hpp>

#include "kernels_src/attention/decode_attention_params.h"
#include "ops/attention/cache.hpp"
#include "ops/definition.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

template <>
struct Definition<DecodeAttentionSpec> {
  using Spec = DecodeAttentionSpec;

  static constexpr std::string_view name = "decode_attention";
  static constexpr auto kernels = std::to_array<std::string_view>({name, "decode_attention_merge"});
  static constexpr std::string_view summary = "softmax(q K^T * scale) V, for one query token a sequence";

  static void fields(auto& spec, auto& visit) { attention_fields(spec, visit); }

  static void tuning_fields(auto& tuning, auto& visit) {
    visit("warps", tuning.warps, "in a block: 1, 2, 4 or 8");
    visit("stages", tuning.stages, "tiles of 16 keys that each warp has in shared memory: 2 to 8");
    visit("blocks_per_sm", tuning.blocks_per_sm, "1 to 8");
    visit("cluster", tuning.cluster, "the most blocks that merge through shared memory: 1 to 16");
  }

  KJIT_ARGUMENTS(query, key_cache, value_cache, output, lengths, page_table, lse, workspace, key_scale,
                 value_scale, sinks, inputs, row_scales);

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
    int lone_shared_bytes;    // without what clusters need
    int spread_shared_bytes;  // enough that no multiprocessor takes more than its share of blocks
    int most_in_cluster;      // the tuning's, or fewer if the GPU cannot place so many
    InputBinder binder;
  };

  static constexpr int tile_keys = 16;
  static constexpr int merge_threads = 256;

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
