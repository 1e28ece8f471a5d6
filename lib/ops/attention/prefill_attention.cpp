#include "ops/attention/prefill_attention.hpp"

#include <numbers>

#include "core/math.hpp"
#include "ops/op_impl.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<PrefillAttentionSpec>;
using Params = device::PrefillAttentionParams;

enum KernelIndex : std::size_t { plan_kernel, merge_kernel, kernel_for_64_rows, mask_kernel = 4 };

/// The most heads of a group that leave few of a block's rows empty.
int heads_per_block(int group) {
  int heads = std::min<int>(group, device::group_rows);
  while (group % heads != 0 || 2 * device::group_rows % heads > 4) --heads;
  return heads;
}

Params bind_tensors(const Self::Spec& spec, const Self::Spec::Args& args, TensorChecker& check) {
  const int tokens = TensorChecker::count("query", args.query, 0, max_tokens);
  if (!args.offsets && spec.page_size > 0) fail("offsets is missing, and a paged cache needs them");
  if (!args.offsets) TensorChecker::forbid("lengths", args.lengths, "there are no offsets");
  const device::Ragged ragged = check.ragged(args.offsets, tokens, max_attention_batch);
  Params params{bind_cache(spec, args, check, ragged.sequences, !args.offsets)};
  params.ragged = ragged;
  params.query = check.aligned_heads("query", args.query, tokens, spec.query_heads, spec.head_dim);
  params.output = check.aligned_heads("output", args.output, tokens, spec.query_heads, value_dim_of(spec));
  params.lse = check.per_head("lse", args.lse, tokens, spec.query_heads);
  require_ascending("query", args.query);
  require_ascending("key_cache", args.key_cache);
  require_ascending("value_cache", args.value_cache);
  if (!args.offsets && params.capacity < tokens)
    fail("key_cache: it must hold the {} tokens' own keys, got {}", tokens, params.capacity);
  params.whole_tiles = !args.offsets && spec.window == 0 && spec.first_key == 0;
  return params;
}

/// Cutting a batch's jobs along their keys can fill the chip, but few keys of one sequence are not worth a
/// list.
bool may_be_cut(const Self::Plan& plan, const Params& params) {
  const bool few_keys = params.capacity <= std::max(plan.latent ? 128 : 1024, 2 * params.ragged.tokens);
  return params.ragged.offsets.data != nullptr && !(params.batch == 1 && few_keys);
}

/// One sequence's jobs are of about one length, so they need no cutting if their waves are many or nearly
/// full.
bool fills_chip_alone(const Params& params, std::int64_t jobs, int multiprocessors) {
  return params.batch == 1 &&
         (jobs >= 3 * multiprocessors || 8 * jobs >= 7 * round_up(jobs, multiprocessors));
}

int groups_for(const Self::Plan& plan, const Params& params, int multiprocessors) {
  if (plan.halved()) return plan.most_groups;
  if (const int rows = *plan.spec.tuning.tile_tokens; rows != 0) return rows / device::group_rows;
  const std::int64_t tiles = ceil_div(params.ragged.tokens, device::group_rows / plan.heads_per_block);
  return (may_be_cut(plan, params) ? tiles > 1 : tiles * plan.head_blocks() > multiprocessors)
             ? plan.most_groups
             : 1;
}

/// A thread lists a sequence of one job, and a warp a longer one. Idle warps would only take the others'
/// turns.
int plan_threads(const Params& params) {
  const bool some_are_long = params.ragged.tokens > std::int64_t{params.batch} * params.tile_tokens;
  const int warps = some_are_long ? params.batch : ceil_div<int>(params.batch, warp_size);
  return warp_size * std::clamp<int>(warps, 4, device::prefill_plan_threads / warp_size);
}

/// Of the tiles that a mask leaves.
int lists_for_each_job(const Self::Plan& plan) { return plan.masks_by_head ? plan.head_blocks() : 1; }

int most_tiles_of_job(const Self::Plan& plan, const Params& params) {
  const std::int64_t reach =
      plan.spec.window > 0 ? 2 * std::int64_t{plan.spec.window} + params.tile_tokens : max_keys;
  return ceil_div(static_cast<int>(std::min<std::int64_t>(params.capacity, reach)), plan.tile_keys) + 1;
}

/// A job of more than a share is cut into parts of over half of one, so there are at most two slots a share.
struct ListLayout {
  ListLayout(const Self::Plan& plan, const device::PrefillList& list)
      : jobs{splits + list.shares * sizeof(device::PrefillSplit)},
        records{jobs + list.most_jobs * sizeof(device::PrefillJob)},
        tiles{records + sizeof(float) * 2 * list.shares * list.slot_tokens * plan.spec.query_heads *
                            (value_dim_of(plan.spec) + 4)},
        end{tiles + sizeof(int) * list.most_jobs * lists_for_each_job(plan) * list.tiles_pitch} {}

  std::size_t splits = sizeof(device::PrefillCounts);
  std::size_t jobs;
  std::size_t records;
  std::size_t tiles;
  std::size_t end;
};

void map_tensors(const Self::Plan& plan, Params& p, const Queue& queue) {
  const Self::Spec& spec = plan.spec;
  const auto dims = [](int count) { return MappedAxis{count, 1, device::panel_columns}; };
  queue.map(p.query_map, p.query.data,
            std::array{
                dims(spec.head_dim), MappedAxis{spec.query_heads, p.query.inner_stride, plan.heads_per_block},
                MappedAxis{p.ragged.tokens, p.query.outer_stride, p.tile_tokens}, MappedAxis{1, 0, 1}});
  const auto map_cache = [&](device::TensorMap& map, const device::Cache<const void>& cache, int dim,
                             int rows) {
    const bool empty = p.capacity == 0;  // and so never read
    const int page_rows = spec.page_size > 0 ? spec.page_size : p.capacity;
    queue.map(map, empty ? p.query.data : cache.data,
              std::array{dims(dim), MappedAxis{empty ? 1 : page_rows, cache.row_stride, rows},
                         MappedAxis{empty ? 1 : spec.kv_heads, cache.head_stride, 1},
                         MappedAxis{empty ? 1 : p.last_page + 1, cache.page_stride, 1}});
  };
  map_cache(p.key_map, p.keys, spec.head_dim, p.whole_tiles ? plan.tile_keys : plan.piece_keys);
  const int value_dim = plan.latent ? spec.head_dim : value_dim_of(spec);
  map_cache(p.value_map, p.values, value_dim, p.whole_tiles ? plan.tile_keys : plan.piece_keys);
  if (!p.whole_tiles) map_cache(p.value_row_map, p.values, value_dim, 1);
}

}  // namespace

int Self::Plan::shared_bytes(int groups) const {
  const int row_bytes = 2 * round_up<int>(spec.head_dim, device::panel_columns);
  // A further stage for the front of a latent key takes the room of the queries' front.
  const int handed_over = latent ? device::group_threads * (tile_keys + 8) : 0;
  return device::prefill_header_bytes + (block_rows(groups) + stages * tile_keys) * row_bytes + handed_over;
}

Self::Plan Self::plan(Spec spec, Arch arch) {
  resolve_attention_fields(spec);
  if (spec.cache_dtype == spec.dtype) spec.cache_dtype.reset();
  require_range("value_dim", value_dim_of(spec), 8, spec.head_dim);
  require_multiple("value_dim", value_dim_of(spec), 8);
  if (spec.value_dim == spec.head_dim) spec.value_dim.reset();
  const bool hopper = arch == Arch::sm_90a;
  const bool small = spec.head_dim <= 128;
  const bool huge = spec.head_dim > 256;
  if (huge) require_multiple("value_dim", value_dim_of(spec), 2 * device::panel_columns);
  const int most_groups = hopper || small || huge ? 2 : 1;  // only Hopper's loaders can lend their registers
  spec.tuning.tile_tokens = spec.tuning.tile_tokens.value_or(0);
  require_range("tuning.tile_tokens", *spec.tuning.tile_tokens, 0,
                (huge ? 1 : most_groups) * device::group_rows);
  require_multiple("tuning.tile_tokens", *spec.tuning.tile_tokens, device::group_rows);
  const int piece_keys = spec.page_size == 0 ? 16 : std::min(spec.page_size, 16);
  Plan plan{.spec = spec,
            .arch = arch,
            .heads_per_block = heads_per_block(spec.query_heads / spec.kv_heads),
            .most_groups = most_groups,
            .tile_keys = (hopper ? 32 : 16) * (small  ? 4
                                               : huge ? 1
                                                      : 2),
            .piece_keys = piece_keys,
            .copy_engine = hopper && !spec.cache_dtype && piece_keys >= 8,
            .stages = 6,
            .masks_by_head = ScoreSnippets::of(spec).masks_by_head(),
            .binder = {spec.inputs, {spec.score, spec.mask}}};
  while (plan.shared_bytes(most_groups) > shared_bytes_for_each(1, arch)) --plan.stages;
  if (plan.stages < (spec.cache_dtype ? 3 : 2))
    fail("cache_dtype: with a head_dim of {}, e4m3 needs more shared memory than {} has", spec.head_dim,
         to_string(arch));
  return plan;
}

Program Self::program(const Plan& plan) {
  Spec spec = plan.spec;
  spec.value_dim = value_dim_of(spec);
  const auto log2_scale = static_cast<float>(*spec.scale * std::numbers::log2e);
  const bool scales_early = spec.cache_dtype || !(log2_scale > 0x1p-20F && log2_scale < 0x1p20F);
  Config config;
  Program program =
      program_of(spec, plan.latent ? "attention/latent_attention.cuh" : "attention/prefill_attention.cuh",
                 ScoreSnippets::of(spec)
                     .configure(config)
                     .set("latent", plan.latent)
                     .set("halved", plan.halved())
                     .set("paired", plan.paired())
                     .set("Cached", cached_dtype(spec))
                     .set("scales_early", scales_early)
                     .set("log2_scale", log2_scale)
                     .set("heads_per_block", plan.heads_per_block)
                     .set("most_groups", plan.most_groups)
                     .set("tile_keys", plan.tile_keys)
                     .set("piece_keys", plan.piece_keys)
                     .set("copy_engine", plan.copy_engine)
                     .set("stages", plan.stages));
  if (!spec.mask.empty()) program.source += "#include \"prefill_mask.cuh\"\n";
  return program;
}

std::vector<std::string_view> Self::kernels_of(const Plan& plan) {
  std::vector<std::string_view> names{kernels.begin(), kernels.end()};
  if (!plan.spec.mask.empty()) names.emplace_back("prefill_attention_mask");
  return names;
}

Self::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  TensorChecker check{device.ordinal, plan.spec.dtype};
  Call call{plan, bind_tensors(plan.spec, args, check)};
  Params& params = call.params;
  device::PrefillList& list = params.list;
  const int tokens = params.ragged.tokens;
  params.inputs = bind_inputs(plan, args, params, tokens, device.ordinal);
  call.groups = groups_for(plan, params, device.multiprocessors);
  params.tile_tokens = plan.block_rows(call.groups) / plan.heads_per_block;
  list.most_jobs = ceil_div(tokens, params.tile_tokens);
  const bool cuts =
      may_be_cut(plan, params) &&
      !fills_chip_alone(params, std::int64_t{list.most_jobs} * plan.head_blocks(), device.multiprocessors);
  if (cuts || !plan.spec.mask.empty()) {
    if (cuts && !plan.spec.batch_invariant)
      list.shares = static_cast<int>(plan.shares * device.multiprocessors) / plan.head_blocks();
    list.most_jobs += std::min(params.batch, tokens) + 2 * list.shares;
    list.slot_tokens = std::min(params.tile_tokens, tokens);
    list.tiles_pitch = plan.spec.mask.empty() ? 0 : 1 + most_tiles_of_job(plan, params);
    call.workspace_bytes = ListLayout{plan, list}.end;
  }
  const std::int64_t jobs = std::int64_t{list.most_jobs} * plan.head_blocks();
  if (jobs > 1 << 30)
    fail("query: {} tokens of {} heads are too many for one call", tokens, plan.spec.query_heads);
  call.blocks = static_cast<int>(std::min<std::int64_t>(jobs, device.multiprocessors));
  if (plan.paired()) call.blocks -= call.blocks % 2;
  call.workspace = check.workspace(args.workspace, static_cast<std::int64_t>(call.workspace_bytes));
  return call;
}

void Self::Call::enqueue_jobs(Queue& queue) {
  if (params.ragged.tokens == 0 || params.batch == 0) return;
  if (plan.copy_engine) map_tensors(plan, params, queue);
  device::PrefillList& list = params.list;
  if (auto* memory = workspace_bytes > 0
                         ? static_cast<std::byte*>(queue.workspace(workspace, workspace_bytes))
                         : nullptr) {
    const ListLayout layout{plan, list};
    list.counts = reinterpret_cast<device::PrefillCounts*>(memory);
    list.splits = reinterpret_cast<device::PrefillSplit*>(memory + layout.splits);
    list.jobs = reinterpret_cast<device::PrefillJob*>(memory + layout.jobs);
    list.records = reinterpret_cast<float*>(memory + layout.records);
    list.tiles = reinterpret_cast<int*>(memory + layout.tiles);
    queue.launch(plan_kernel, {.block = plan_threads(params), .dependent = true}, params);
    if (list.tiles_pitch > 0)
      queue.launch(mask_kernel,
                   {.grid = {list.most_jobs, lists_for_each_job(plan)},
                    .block = device::prefill_mask_threads,
                    .dependent = true},
                   params);
  }
  const int loaders = plan.copy_engine && groups == 1 ? warp_size : device::group_threads;
  queue.launch(kernel_for_64_rows + plan.block_rows(groups) / device::group_rows - 1,
               {.grid = blocks,
                .block = groups * device::group_threads + loaders,
                .shared_bytes = static_cast<std::size_t>(plan.shared_bytes(groups)),
                .cluster = plan.paired() ? 2 : 1,
                .dependent = true},
               params);
}

void Self::Call::enqueue_merge(Queue& queue) const {
  if (params.list.counts == nullptr) return;
  queue.launch(merge_kernel,
               {.grid = 2 * params.list.shares * plan.head_blocks(),
                .block = device::prefill_merge_threads,
                .dependent = true},
               params);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(PrefillAttentionSpec);
