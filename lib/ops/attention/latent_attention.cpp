#include "ops/attention/latent_attention.hpp"

#include "ops/op_impl.hpp"

namespace kjit::ops {

using Self = Definition<LatentAttentionSpec>;

PrefillAttentionSpec Self::as_prefill(const Spec& spec) {
  return {.dtype = spec.dtype,
          .query_heads = spec.heads,
          .kv_heads = 1,
          .head_dim = spec.latent_dim + spec.rotary_dim,
          .scale = spec.scale,
          .page_size = spec.page_size,
          .batch_invariant = spec.batch_invariant,
          .value_dim = spec.latent_dim,
          .first_key = spec.first_key};
}

Self::Plan Self::plan(Spec spec, Arch arch) {
  require_dtype("dtype", spec.dtype, {DType::bf16, DType::f16});
  require_range("heads", spec.heads, 1, 1024);
  require_range("latent_dim", spec.latent_dim, 128, 512);
  require_multiple("latent_dim", spec.latent_dim, 128);
  require_range("rotary_dim", spec.rotary_dim, 0, 64);
  require_multiple("rotary_dim", spec.rotary_dim, 8);
  require_pow2("page_size", spec.page_size, 1, max_keys);
  require_range("first_key", spec.first_key, 0, max_keys);
  require_positive("scale", spec.scale);
  spec.tuning.shares = spec.tuning.shares.value_or(1);
  require_range("tuning.shares", *spec.tuning.shares, 1, 4);

  const bool hopper = arch == Arch::sm_90a;
  Prefill::Plan plan{.spec = as_prefill(spec),
                     .arch = arch,
                     .heads_per_block = device::group_rows,
                     .most_groups = 2,
                     .tile_keys = hopper ? 64 : 32,
                     .piece_keys = std::min(spec.page_size, 16),
                     .copy_engine = hopper && spec.page_size >= 8,
                     .stages = 4,
                     .latent = true,
                     .shares = 0.9 * *spec.tuning.shares};  // jobs that nearly fill the chip stay whole
  while (spec.heads % plan.heads_per_block != 0) --plan.heads_per_block;
  while (plan.shared_bytes(2) > shared_bytes_for_each(1, arch))
    plan.stages > 2 || plan.tile_keys == 16 ? --plan.stages : plan.tile_keys /= 2;
  return {spec, plan};
}

Self::Prefill::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  const std::int64_t pages = TensorChecker::extent("cache", args.cache, 0);
  const int width = plan.prefill.spec.head_dim;
  TensorChecker{device.ordinal, spec.dtype}.aligned_rows("cache", args.cache, {pages, spec.page_size, width});
  require_ascending("cache", args.cache);
  const Dims& strides = args.cache.strides;
  const ConstTensorView keys{args.cache.data,
                             spec.dtype,
                             device.ordinal,
                             {pages, 1, spec.page_size, width},
                             {strides[0], 0, strides[1], 1}};
  return Prefill::bind(plan.prefill,
                       {args.query, keys, keys.slice(3, 0, spec.latent_dim), args.output, args.offsets,
                        args.lengths, args.page_table, args.lse, args.workspace},
                       device);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(LatentAttentionSpec);
