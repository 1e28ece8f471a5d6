// The chain's calls of attention.

#include "engine/composed/op_chain.hpp"
#include "engine/composed/side_by_side.hpp"
#include "kernels_src/models/joint_norm.h"
#include "kernels_src/models/latent.h"
#include "kernels_src/models/widen.h"
#include "ops/definition.hpp"

namespace kjit::models {
namespace {

TensorView half(const TensorView& both, int index) {
  return both.slice(0, index, index + 1).reshape(Dims{std::span{both.shape}.subspan(1)});
}

/// Adds a layer's pages and scales to an op's arguments.
template <class Args>
Args with_cache(const DeviceStorage::Kept& kept, Args args) {
  args.key_cache = kept.pages[0];
  args.value_cache = kept.pages[1];
  args.row_scales = kept.row_scales();
  if (kept.head_scales) {
    const TensorView both = kept.head_scales.reshape({2, kept.pages[0].shape[1]});
    args.key_scale = half(both, 0);
    args.value_scale = half(both, 1);
  }
  return args;
}

}  // namespace

void OpChain::call(const ComposedPlan::Attend& how) {
  const Attention& step = how.step;
  const DeviceBatch& batch = *batch_;
  const DeviceStorage::Kept& kept = parts_.storage.of(&parts_.config.owner_of(step));
  const TensorView inputs = input().values;
  const TensorView y = output(step.outputs());
  const int query_heads = std::max(step.query_heads, 1);  // the op needs one, so a key may stand in
  const int head_width = step.head_dim * (step.gated ? 2 : 1);
  const TensorView heads =
      inputs.slice(1, 0, query_heads * head_width).reshape({inputs.shape[0], query_heads, head_width});
  const TensorView query = rows(prepared_, query_heads * step.head_dim);

  if (step.joint_norms) normalize_jointly(step, inputs);
  const auto of_head = [&](const Weight& weight) {
    return parts_.weights[step.joint_norms ? nullptr : weight];
  };
  QkvPostprocess::Args args{.query_weight = of_head(step.query_norm.weight),
                            .key_weight = of_head(step.key_norm),
                            .query = query,
                            .positions = batch.positions,
                            .query_in = heads.slice(2, 0, step.head_dim)};
  if (step.lender) {  // a query stands in for the key and the value, and those are thrown away
    args.key_in = args.value_in = inputs.slice(1, 0, step.head_dim);
    args.key = args.value = y.slice(1, 0, step.head_dim);
  } else {
    args = with_cache(kept, args);
    args.key_in = inputs.slice(1, step.query_rows(), step.query_rows() + step.key_rows());
    args.value_in = inputs.slice(1, step.first_value(), step.inputs());
    args.slots = batch.groups[kept.group].places;
  }
  execute(how.rotate_and_cache.at(batch.shape.reach), args);
  if (!how.many) return;
  attend(how, query, y);
  if (step.gated) execute(how.gate, {.x = y, .gate = heads.slice(2, step.head_dim, heads.shape[2]), .y = y});
}

void OpChain::normalize_jointly(const Attention& step, const TensorView& heads) const {
  const TensorView squares = rows(joint_squares_, 2);
  const std::optional<Ranks>& ranks = parts_.config.ranks;
  const device::JointNormParams params{
      heads.data,
      heads.strides[0],
      {step.query_rows(), step.key_rows()},
      {parts_.weights[step.query_norm.weight].data, parts_.weights[step.key_norm].data},
      static_cast<float*>(squares.data),
      ranks ? ranks->count() : 1,
      static_cast<float>(step.query_norm.epsilon)};
  const LaunchConfig config{
      .grid = {heads.shape[0], 2}, .block = device::joint_norm_threads, .dependent = true};
  launch("sum_joint_squares", config, params);
  if (ranks) all_reduce(squares);
  launch("apply_joint_norm", config, params);
}

/// A token that may share keys attends to those and to its own apart, and the two results are merged.
void OpChain::attend(const ComposedPlan::Attend& how, const TensorView& query, const TensorView& y) {
  const Attention& step = how.step;
  const DeviceBatch& batch = *batch_;
  const DeviceStorage::Kept& kept = parts_.storage.of(&parts_.config.owner_of(step));
  const int singles = how.one ? batch.shape.singles : 0;
  const int sharing = how.shared ? batch.shape.sharing : 0;
  const TensorView halves = shaped(halves_, {2, sharing, step.query_heads, step.head_dim});
  const TensorView half_lse = shaped(half_lse_, {2, sharing, step.query_heads});
  const auto first = [](const TensorView& all, int count) { return all ? all.slice(0, 0, count) : all; };
  const auto rest = [&](const TensorView& all) { return all.slice(0, singles, all.shape[0]); };
  const TensorView& table = batch.groups[kept.group].table;
  const auto way_for = [&](int tokens) {
    return tokens <= sharing ? std::tuple{half(halves, 1), half(half_lse, 1), batch.shared.own_lengths,
                                          batch.shared.own_table}
                             : std::tuple{y, TensorView{}, batch.lengths, table};
  };

  // The last of these may run beside the singles.
  std::vector<std::pair<const ComposedPlan::Shared<PrefillAttentionSpec>*, PrefillAttention::Args>> prefills;
  const auto add_prefill = [&](const auto& op, const DeviceStorage::Kept& cache,
                               const PrefillAttention::Args& args) {
    prefills.emplace_back(&op, with_cache(cache, args));
    if ((*op).spec().sinks) prefills.back().second.sinks = parts_.weights[step.sinks];
  };
  if (sharing > 0)
    add_prefill(how.shared, kept,
                {first(query, sharing),
                 {},
                 {},
                 half(halves, 0),
                 batch.shared.offsets,
                 batch.shared.lengths,
                 table,
                 half(half_lse, 0),
                 workspace_});
  if (singles < batch.shape.sequences) {
    const auto [out, lse, lengths, its_table] = way_for(batch.shape.tokens);
    const bool widens = batch.shape.widens && how.widened;
    add_prefill(widens ? how.widened : how.many, widens ? widen(step, singles) : kept,
                {query,
                 {},
                 {},
                 out,
                 rest(batch.offsets),
                 rest(lengths),
                 rest(widens ? batch.wide_table : its_table),
                 lse,
                 workspace_});
  }
  const bool side_by_side = batch.shape.aside > 0 && step.sees_all_before();
  for (const auto& [op, args] : std::span{prefills}.first(prefills.size() - (side_by_side ? 1 : 0)))
    execute(*op, args);
  if (singles > 0) {
    const auto [out, lse, lengths, its_table] = way_for(singles);
    auto args = with_cache<DecodeAttention::Args>(kept, {first(query, singles),
                                                         {},
                                                         {},
                                                         first(out, singles),
                                                         first(lengths, singles),
                                                         first(its_table, singles),
                                                         first(lse, singles),
                                                         workspace_});
    args.sinks = parts_.weights[step.sinks];
    if (side_by_side) {
      auto& [op, its_args] = prefills.back();
      its_args.workspace = side_workspace_;
      execute_side_by_side(stream_, **op, its_args, *how.one, args, batch.shape.aside, multiprocessors_);
    } else {
      execute(how.one, args);
    }
  }
  if (sharing > 0) execute(how.merge, {halves, half_lse, first(y, sharing)});
}

DeviceStorage::Kept OpChain::widen(const Attention& step, int first) const {
  const DeviceBatch& batch = *batch_;
  const DeviceStorage::Kept& kept = parts_.storage.of(&parts_.config.owner_of(step));
  const TensorView wide = shaped(parts_.storage.wide_pages(),
                                 {2, parts_.layout.wide_pages, step.kv_heads, page_tokens, step.head_dim});
  const auto from_first = [&](const TensorView& all) {
    return static_cast<const int*>(all.slice(0, first, all.shape[0]).data);
  };
  launch("widen_pages",
         {.grid = {batch.shape.pages, 2 * step.kv_heads, batch.shape.sequences - first},
          .block = device::widen_threads,
          .dependent = true},
         device::WidenParams{{kept.pages[0].data, kept.pages[1].data},
                             {half(wide, 0).data, half(wide, 1).data},
                             static_cast<const unsigned*>(kept.row_scales().data),
                             static_cast<const float*>(kept.head_scales.data),
                             from_first(batch.offsets),
                             from_first(batch.lengths),
                             from_first(batch.groups[kept.group].table),
                             from_first(batch.wide_table),
                             batch.shape.pages,
                             step.head_dim,
                             step.window});
  return {kept.group, {half(wide, 0), half(wide, 1)}};
}

void OpChain::call(const ComposedPlan::AttendToLatents& how) {
  const Mla& step = how.step;
  const DeviceBatch& batch = *batch_;
  const int group = parts_.storage.of(&step).group;
  const TensorView keys = parts_.storage.of(&step).pages[0];
  const TensorView inputs = input().values;
  const TensorView y = output(step.outputs());
  TensorView queries = inputs.slice(1, 0, step.first_latent());
  if (how.query) {
    const TensorView normalized = rows(y, step.query->inputs);
    execute(how.normalize_query, {queries, parts_.weights[step.query_norm.weight], normalized});
    queries = rows(latents_, step.query->outputs);
    project(*how.query, {normalized}, queries);
  }
  const TensorView absorbed = rows(prepared_, step.query_heads * step.head_dim);
  const TensorView attended = rows(latents_, step.query_heads * step.latent_dim());
  const device::LatentParams params{
      .tokens = batch.shape.tokens,
      .queries = {queries.data, queries.strides[0], step.query_dim()},
      .keys = {inputs.slice(1, step.first_latent(), inputs.shape[1]).data, inputs.strides[0]},
      .positions = static_cast<const int*>(batch.positions.data),
      .places = static_cast<const int*>(batch.groups[group].places.data),
      .norm = parts_.weights[step.latent_norm.weight].data,
      .expansion = parts_.weights[step.expansion].data,
      .cache = keys.data,
      .absorbed = {absorbed.data, absorbed.strides[0], step.head_dim},
      .attended = {attended.data, attended.strides[0], step.latent_dim()},
      .outputs = {y.data, y.strides[0], step.value_dim}};
  const auto for_each_head = [&](std::string_view name, int outputs) {
    const Dim3 grid{ceil_div<int>(params.tokens, device::head_tile_tokens),
                    outputs / device::head_tile_outputs, step.query_heads};
    launch(name, {.grid = grid, .block = ops::warp_size, .dependent = true}, params);
  };
  launch("prepare_latents", {.grid = params.tokens, .block = device::latent_threads, .dependent = true},
         params);
  if (!how.attend) return;
  for_each_head("absorb_queries", step.latent_dim());
  execute(how.attend, {absorbed,
                       shaped(keys, {keys.shape[0], page_tokens, step.head_dim}),
                       attended,
                       batch.offsets,
                       batch.lengths,
                       batch.groups[group].table,
                       {},
                       workspace_});
  for_each_head("expand_outputs", step.value_dim);
}

}  // namespace kjit::models
