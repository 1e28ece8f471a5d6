#include "ops/attention/decode_attention.hpp"
#include "ops/rotary/qkv_postprocess.hpp"
#include "support/bind.hpp"

namespace kjit::test {
namespace {

using Spec = DecodeAttentionSpec;
using Definition = ops::Definition<Spec>;

const Spec grouped{.query_heads = 32, .kv_heads = 8, .head_dim = 128};

Spec::Args args_for(const Spec& spec, int batch, int keys) {
  const TensorView heads = tensor({batch, spec.query_heads, spec.head_dim});
  const TensorView cache = tensor({batch, spec.kv_heads, keys, spec.head_dim});
  return {heads, cache, cache, heads, tensor({batch}, DType::i32)};
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("an impossible attention spec names its limit") {
  const auto plan = [](const Spec& spec, Arch arch = Arch::sm_90a) { return Definition::plan(spec, arch); };
  CHECK_ERROR(InvalidArgument, "multiple of kv_heads", plan({DType::bf16, 7, 2, 64}));
  CHECK_ERROR(InvalidArgument, "head_dim must be a multiple of 8", plan({DType::bf16, 2, 2, 68}));
  CHECK_ERROR(InvalidArgument, "page_size must be a power of two", plan({DType::bf16, 2, 2, 64, 24}));
  CHECK_ERROR(InvalidArgument, "dtype must be one of bf16, f16", plan({DType::f32, 2, 2, 64}));
  Spec tuned = grouped;
  tuned.tuning = {.warps = 8, .stages = 8};
  CHECK_ERROR(InvalidArgument, "bytes of shared memory", plan(tuned));
  tuned.tuning = {.cluster = 2};
  CHECK_ERROR(InvalidArgument, "clusters need sm_90a", plan(tuned, Arch::sm_80));
}

TEST_CASE("every head dim and group has a plan on every target") {
  for (const Arch arch : all_archs) {
    for (int dim = 8; dim <= 256; dim += 8) {
      for (const int group : {1, 7, 16, 32, 100}) {
        for (const DType cached : {DType::bf16, DType::e4m3}) {
          const auto plan = Definition::plan(
              {.query_heads = group, .kv_heads = 1, .head_dim = dim, .cache_dtype = cached}, arch);
          REQUIRE(plan.heads_per_block * plan.head_blocks >= group);
        }
      }
    }
  }
}

TEST_CASE("small calls merge in a cluster and large ones in a second kernel") {
  const auto small = test::bind(grouped, args_for(grouped, 1, 2048));
  CHECK(small.config.cluster == Dim3{1, 8});
  CHECK(small.merge_config.grid.count() == 0);
  CHECK(test::bind(grouped, args_for(grouped, 1, 2048), Arch::sm_80).params.jobs == 1);

  CHECK(test::bind(grouped, args_for(grouped, 256, 512)).config.grid == Dim3{8, 256});

  Spec::Args large = args_for(grouped, 64, 4096);
  CHECK(test::bind(grouped, large).config.grid == Dim3{8, 16});
  CHECK(test::bind(grouped, large).params.jobs == 16);
  large.lengths = {};
  CHECK(test::bind(grouped, large).params.jobs == 0);
}

TEST_CASE("attention's workspace never shrinks as a call grows") {
  Random random{3};
  for (int trial = 0; trial < 300; ++trial) {
    Spec spec = grouped;
    spec.batch_invariant = random.coin();
    const int batch = random.between(0, 40);
    const int keys = random.between(0, 3000);
    CHECK(test::bind(spec, args_for(spec, batch, keys)).workspace_bytes <=
          test::bind(spec, args_for(spec, batch + random.between(0, 3), keys + random.between(0, 200)))
              .workspace_bytes);
  }
}

TEST_CASE("a wrong attention tensor is named") {
  const auto with = [](auto member, const TensorView& view) {
    Spec::Args args = args_for(grouped, 2, 100);
    args.*member = view;
    return test::bind(grouped, args);
  };
  CHECK_ERROR(InvalidArgument, "value_cache: expected shape [2, 8, 100, 128]",
              with(&Spec::Args::value_cache, tensor({2, 100, 8, 128})));
  CHECK_ERROR(InvalidArgument, "key_cache: its address and its strides",
              with(&Spec::Args::key_cache, strided({2, 8, 100, 128}, {200000, 20000, 132, 1})));
  CHECK_ERROR(InvalidArgument, "page_table was given",
              with(&Spec::Args::page_table, tensor({2, 7}, DType::i32)));
  CHECK_ERROR(InvalidArgument, "key_scale was given", with(&Spec::Args::key_scale, tensor({1}, DType::f32)));
  CHECK_ERROR(InvalidArgument, "lse: expected dtype f32", with(&Spec::Args::lse, tensor({2, 32})));
  CHECK_ERROR(InvalidArgument, "workspace: expected at least",
              with(&Spec::Args::workspace, tensor({16}, DType::u8)));

  const QkvPostprocessSpec append{
      .query_heads = 1, .kv_heads = 1, .head_dim = 8, .weight = NormWeight::none, .write_cache = true};
  const TensorView cache = tensor({3, 1, 4, 8});
  CHECK_ERROR(
      InvalidArgument, "slots is missing",
      test::bind(
          append,
          {.packed = tensor({1, 24}), .query = tensor({1, 8}), .key_cache = cache, .value_cache = cache}));
}

TEST_SUITE_END();

}  // namespace kjit::test
