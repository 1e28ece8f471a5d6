#include "ops/attention/decode_attention.hpp"

#include <algorithm>
#include <bit>

#include "core/math.hpp"
#include "ops/op_impl.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<DecodeAttentionSpec>;
using Params = device::DecodeAttentionParams;

constexpr int max_grid_rows = 65535;

// Up to this much a block, counted once for every 8 heads, one launch beats an even share of the card and a
// second launch.
constexpr std::size_t max_cluster_block_bytes = 128 << 10;
constexpr std::size_t max_short_bytes = 512 << 10;

// Loading a query and merging its result take as long as streaming this many units.
constexpr int units_per_short_sequence = 3;

Params bind_tensors(const Self::Spec& spec, const Self::Spec::Args& args, TensorChecker& check) {
  const std::int64_t batch = TensorChecker::extent("query", args.query, 0);
  if (batch > max_attention_batch)
    fail("query: a batch may have {} sequences, got {}", max_attention_batch, batch);
  const auto query = check.aligned_heads("query", args.query, batch, spec.query_heads, spec.head_dim);
  const auto output = check.aligned_heads("output", args.output, batch, spec.query_heads, spec.head_dim);
  return {bind_cache(spec, args, check, static_cast<int>(batch)), query, output,
          check.per_head("lse", args.lse, batch, spec.query_heads)};
}

/// How one call's keys are divided among blocks, from its shapes alone.
class Division {
 public:
  Division(const Self::Plan& plan, const Params& params, bool has_lengths, const Device& device)
      : plan_{plan},
        spec_{plan.spec},
        batch_{params.batch},
        has_lengths_{has_lengths},
        multiprocessors_{device.multiprocessors},
        most_workers_{std::max(multiprocessors_ * *spec_.tuning.blocks_per_sm / plan.head_blocks, 1)} {
    // A window may start anywhere in its first tile.
    const int keys =
        spec_.window > 0 ? std::min(params.capacity, spec_.window + Self::tile_keys - 1) : params.capacity;
    units_ = std::max(ceil_div(keys, plan.unit_keys), 1);
    if (std::int64_t{batch_} * units_ * plan.steps_per_unit > max_keys) {
      fail("key_cache: {} sequences of up to {} keys are too many for one call", batch_, keys);
    }
  }

  int workers() const { return std::min(most_workers_, batch_ * units_); }

  /// With many short sequences, a block for each does best: the GPU hands them out as others end.
  bool many_short() const {
    return !spec_.batch_invariant && batch_ >= 8 * most_workers_ / *spec_.tuning.blocks_per_sm &&
           batch_ <= max_grid_rows && units_ * unit_bytes() <= max_short_bytes;
  }

  /// How many blocks share each sequence and merge it themselves, or 0 if workers share the batch.
  int cluster() const {
    if (many_short()) return 1;
    if (spec_.batch_invariant || batch_ == 0 || batch_ > most_workers_) return 0;
    const auto available = static_cast<int>(std::bit_floor(static_cast<unsigned>(most_workers_ / batch_)));
    const int size = std::min({plan_.most_in_cluster, available, ceil_pow2(units_)});
    const std::size_t unit_cost = unit_bytes() * ceil_div(plan_.heads_per_block, 8);
    const auto small_enough = [&](int blocks) {
      return ceil_div(units_, blocks) * unit_cost <= max_cluster_block_bytes;
    };
    // Clusters of 16 that fill the card do not spread evenly over it.
    if (size == 16 && 2 * size * batch_ > most_workers_ && small_enough(8)) return 8;
    return small_enough(size) ? size : 0;
  }

  int least_units() const {
    const bool balances = has_lengths_ && batch_ > 1 && cluster() == 0 && !spec_.batch_invariant;
    return balances ? std::min(units_, units_per_short_sequence) : 1;
  }

  /// How many merges there can be: 0 if no sequence can be split.
  int jobs() const {
    if (cluster() > 0 || units_ == 1 || batch_ == 0) return 0;
    if (spec_.batch_invariant) return batch_;
    const bool even = !has_lengths_ && spec_.window == 0 && spec_.first_key == 0 &&
                      ceil_div(batch_ * units_, workers()) % units_ == 0;
    return even || workers() == 1 ? 0 : std::min(batch_, workers());
  }

  /// Enough blocks for each job to be quick, and few enough in all that idle ones cost nothing.
  int merge_slices() const {
    const int most_parts = spec_.batch_invariant ? units_ : workers();
    const int lanes = std::clamp(ceil_pow2(most_parts) / 4, 1, warp_size);
    const int useful = ceil_div(spec_.query_heads * spec_.head_dim / 4 * lanes, Self::merge_threads);
    return std::clamp(2 * multiprocessors_ / std::max(jobs(), 1), 1, useful);
  }

  /// It never shrinks as a batch or a cache grows, so one workspace for the largest serves all.
  std::int64_t workspace_bytes() const {
    const std::int64_t slots = spec_.batch_invariant ? batch_ * units_ : workers() + batch_;
    return slots * spec_.query_heads * plan_.record_floats * 4;
  }

 private:
  std::size_t unit_bytes() const {
    return 2 * size_of(*spec_.cache_dtype) * plan_.unit_keys * spec_.head_dim;
  }

  const Self::Plan& plan_;
  const Self::Spec& spec_;
  int batch_;
  bool has_lengths_;
  int multiprocessors_;
  int most_workers_;
  int units_;  // in the longest possible sequence
};

}  // namespace

void Self::fit_to_gpu(Plan& plan, std::span<const Kernel> loaded) {
  const int largest =
      state_of(loaded[0]).largest_cluster(*plan.spec.tuning.warps * warp_size, plan.shared_bytes);
  while (plan.most_in_cluster > largest) plan.most_in_cluster /= 2;
}

Self::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  Params params = bind_tensors(spec, args, check);
  params.inputs = bind_inputs(plan, args, params, params.batch, device.ordinal);
  const Division division{plan, params, static_cast<bool>(args.lengths), device};
  params.workspace = check.workspace(args.workspace, division.workspace_bytes());
  params.cluster = division.cluster();
  params.least_units = division.least_units();
  params.workers = division.workers();
  params.jobs = division.jobs();

  const bool clustered = params.cluster > 1;
  return {
      .config = {.grid = {plan.head_blocks,
                          params.cluster > 0 ? params.batch * params.cluster : division.workers()},
                 .block = *spec.tuning.warps * warp_size,
                 .shared_bytes = static_cast<std::size_t>(clustered               ? plan.shared_bytes
                                                          : division.many_short() ? plan.lone_shared_bytes
                                                                                  : plan.spread_shared_bytes),
                 .cluster = {1, clustered ? params.cluster : 1},
                 .dependent = true},
      .merge_config = {.grid = {params.jobs, division.merge_slices()},
                       .block = merge_threads,
                       .dependent = true},
      .params = params,
      .workspace_bytes = static_cast<std::size_t>(division.workspace_bytes())};
}

void Self::Call::enqueue(Queue& queue) {
  if (merge_config.grid.count() > 0) params.workspace = queue.workspace(params.workspace, workspace_bytes);
  queue.launch(0, config, params);
  queue.launch(1, merge_config, params);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(DecodeAttentionSpec);
