#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "ops/attention/decode_attention.hpp"
#include "ops/program_of.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<DecodeAttentionSpec>;

constexpr int invariant_unit_keys = 512;

/// All of the plan that does not depend on tuning.
Self::Plan lay_out(const Self::Spec& spec) {
  const int element_bytes = static_cast<int>(size_of(*spec.cache_dtype));
  Self::Plan plan{.spec = spec,
                  .padded_dim = round_up(spec.head_dim, 32 / element_bytes),
                  .record_floats = spec.head_dim + 4,
                  .binder = {spec.inputs, {spec.score, spec.mask}}};
  const int row_bytes = plan.padded_dim * element_bytes;
  plan.row_pitch = row_bytes % 128 == 0 ? row_bytes : row_bytes + chunk_bytes;

  // The sums of eight heads take a register for every 4 dims, and a thread can spare 128.
  const int most_heads = 8 * std::min(512 / plan.padded_dim, 4);
  const int group = spec.query_heads / spec.kv_heads;
  plan.heads_per_block = ceil_div(group, ceil_div(group, most_heads));
  plan.head_blocks = spec.kv_heads * ceil_div(group, plan.heads_per_block);
  return plan;
}

/// The size of the kernel's `Shared`.
int shared_bytes_for(const Self::Plan& plan, int warps, int stages, bool clusters) {
  const int ring = stages * 2 * Self::tile_keys * plan.row_pitch +
                   (plan.spec.row_scales ? round_up(stages * Self::tile_keys * 4, 128) : 0);
  const int records = plan.heads_per_block * plan.record_floats * 4;
  const int inbox = ceil_pow2(std::max(plan.heads_per_block * plan.spec.head_dim / 4, 16)) * 24 + 16;
  return warps * (ring + records) + (clusters ? inbox : 0);
}

void resolve_tuning(Self::Plan& plan, Arch arch) {
  auto& [warps, stages, blocks_per_sm, cluster] = plan.spec.tuning;
  const bool may_cluster = arch >= Arch::sm_90a && !plan.spec.batch_invariant;
  if (!may_cluster || arch != Arch::sm_90a) cluster = cluster.value_or(1);
  // FP8 needs eight warps too. As two blocks, one streams while the other ends a sequence.
  if (!blocks_per_sm && !warps && !stages && arch == Arch::sm_90a && plan.spec.cache_dtype == DType::e4m3 &&
      plan.row_pitch == 128 && plan.heads_per_block <= 8) {
    blocks_per_sm = 2;
    warps = 4;
  }
  blocks_per_sm = blocks_per_sm.value_or(1);
  require_range("tuning.blocks_per_sm", *blocks_per_sm, 1, 8);
  if (stages) require_range("tuning.stages", *stages, 2, 8);
  if (warps) require_pow2("tuning.warps", *warps, 1, 8);

  const auto room_for = [&](int blocks) { return shared_bytes_for_each(blocks, arch); };
  const bool clusters = cluster != 1;
  const int room = room_for(*blocks_per_sm);
  const auto fits = [&](int its_warps, int its_stages) {
    return shared_bytes_for(plan, its_warps, its_stages, clusters) <= room;
  };
  if (!warps) {
    // Short rows and large groups have more arithmetic for each byte.
    warps = plan.row_pitch < 256 || plan.heads_per_block > 16 ? 8 : 4;
    while (*warps > 1 && !fits(*warps, stages.value_or(2))) *warps /= 2;
  }
  if (!stages) {
    // About 64 KiB a multiprocessor keeps memory busy.
    stages = std::clamp((64 << 10) / (*blocks_per_sm * *warps * 2 * Self::tile_keys * plan.row_pitch), 2, 8);
    while (*stages > 2 && !fits(*warps, *stages)) --*stages;
  }
  plan.shared_bytes = shared_bytes_for(plan, *warps, *stages, clusters);
  if (!fits(*warps, *stages)) {
    fail(
        "tuning.warps and tuning.stages of {} and {} need {} bytes of shared memory; with {} blocks_per_sm, "
        "{} has {}",
        *warps, *stages, plan.shared_bytes, *blocks_per_sm, to_string(arch), room);
  }
  plan.lone_shared_bytes = shared_bytes_for(plan, *warps, *stages, false);
  plan.spread_shared_bytes = std::max(plan.shared_bytes, room_for(*blocks_per_sm + 1) + 256);

  const int most_in_cluster = !may_cluster                                              ? 1
                              : plan.shared_bytes > room_for(2) || arch != Arch::sm_90a ? 8
                                                                                        : 16;
  cluster = cluster.value_or(most_in_cluster);
  require_pow2("tuning.cluster", *cluster, 1, most_in_cluster,
               "clusters need sm_90a or newer and no batch_invariant, and span at most 8 multiprocessors");
  plan.most_in_cluster = *cluster;
}

}  // namespace

Self::Plan Self::plan(Spec spec, Arch arch) {
  resolve_attention_fields(spec);
  spec.cache_dtype = cached_dtype(spec);
  Plan plan = lay_out(spec);
  resolve_tuning(plan, arch);
  const int step_keys = *plan.spec.tuning.warps * tile_keys;
  plan.unit_keys = spec.batch_invariant ? invariant_unit_keys : step_keys;
  plan.steps_per_unit = plan.unit_keys / step_keys;
  return plan;
}

Program Self::program(const Plan& plan) {
  Config config;
  return program_of(plan.spec, "attention/decode_attention.cuh",
                    ScoreSnippets::of(plan.spec)
                        .configure(config)
                        .set("Cached", *plan.spec.cache_dtype)
                        .set("clusters", *plan.spec.tuning.cluster > 1)
                        .set("padded_dim", plan.padded_dim)
                        .set("row_pitch", plan.row_pitch)
                        .set("heads_per_block", plan.heads_per_block)
                        .set("record_floats", plan.record_floats)
                        .set("shared_bytes", plan.shared_bytes)
                        .set("steps_per_unit", plan.steps_per_unit)
                        .set("merge_threads", merge_threads));
}

std::vector<DecodeAttentionSpec::Tuning> Self::candidates() {
  std::vector<Spec::Tuning> tunings{{.cluster = 1}};
  for (const auto& [warps, blocks_per_sm] : {std::pair{2, 1}, {4, 1}, {8, 1}, {4, 2}}) {
    for (const int stages : {2, 3, 4}) tunings.push_back({warps, stages, blocks_per_sm});
  }
  return tunings;
}

}  // namespace kjit::ops
