#include "ops/attention/decode_attention.hpp"
#include "support/gpu.hpp"

namespace kjit::test {
namespace {

using Spec = DecodeAttentionSpec;

ops::Sample<Json> sample(const Spec& spec, int batch, int keys) {
  return {ops::spec_to_json(spec), {{"batch", batch}, {"keys", keys}, {"ragged", 0}}};
}

/// Random tensors for a contiguous cache.
struct Attention : Gpu {
  void prepare(const Spec& its_spec, int batch, int keys) {
    spec = its_spec;
    query = random(spec.dtype, {batch, spec.query_heads, spec.head_dim}, ops::normal);
    key_cache = random(spec.dtype, {batch, spec.kv_heads, keys, spec.head_dim}, ops::normal);
    value_cache = random(spec.dtype, key_cache.shape, ops::normal);
  }

  /// With a workspace full of NaN.
  DeviceTensor run(Spec::Args args) {
    auto result = output(spec.dtype, args.query.shape);
    args.output = result;
    const auto op = DecodeAttention::compile(compiler, spec);
    const auto workspace = output(DType::u8, {op.workspace_bytes(args)});
    args.workspace = workspace;
    op.execute(stream, args);
    return result;
  }

  DeviceTensor run(const std::vector<double>& lengths) {
    return run({.query = query,
                .key_cache = key_cache,
                .value_cache = value_cache,
                .lengths = upload(DType::i32, {lengths.size()}, lengths)});
  }

  std::vector<double> row(const DeviceTensor& tensor, std::int64_t index) const {
    const auto values = values_of(tensor);
    return {values.begin() + index * tensor.strides[0], values.begin() + (index + 1) * tensor.strides[0]};
  }

  Spec spec;
  DeviceTensor query;
  DeviceTensor key_cache;
  DeviceTensor value_cache;
};

/// Both ways of merging a sequence's parts.
const std::array<Spec::Tuning, 2> merges{{{}, {.cluster = 1}}};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "attention matches float64 for MHA and GQA and MQA") {
  std::vector<ops::Sample<Json>> samples;
  for (const DType dtype : {DType::bf16, DType::f16}) {
    for (const auto& [batch, query_heads, kv_heads, keys, dim] :
         std::vector<std::array<int, 5>>{{1, 1, 1, 64, 32},
                                         {1, 2, 2, 300, 64},
                                         {1, 32, 32, 2048, 128},
                                         {1, 32, 8, 2048, 128},
                                         {1, 64, 8, 2048, 128},
                                         {1, 16, 1, 2048, 128},
                                         {2, 8, 2, 300, 64}}) {
      samples.push_back(sample({dtype, query_heads, kv_heads, dim}, batch, keys));
    }
  }
  samples.push_back(sample({DType::bf16, 32, 16, 64, 8}, 70, 200));  // a block for each short sequence
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "random attention specs match float64") {
  Random random{4};
  std::vector<ops::Sample<Json>> samples;
  for (int trial = 0; trial < 48; ++trial) {
    Spec spec{.dtype = random.one_of({DType::bf16, DType::f16}),
              .kv_heads = random.between(1, 4),
              .head_dim = trial % 10 == 3 ? 512 : 8 * random.between(1, 32)};
    spec.query_heads = spec.kv_heads * random.one_of({1, 2, 3, 5, 7, 8, 9, 16, 32, 40});
    spec.page_size = random.one_of({0, 0, 1, 2, 8, 16, 32, 256});
    if (random.coin()) spec.scale = 0.01 * random.between(1, 30);
    if (random.coin()) spec.window = random.between(1, 400);
    if (random.between(0, 2) == 0) spec.soft_cap = random.between(2, 50);
    if (random.between(0, 2) == 0) spec.cache_dtype = DType::e4m3;
    spec.row_scales = spec.cache_dtype && spec.dtype == DType::bf16 && trial % 4 != 0;
    spec.batch_invariant = random.between(0, 3) == 0;
    if (random.coin()) spec.tuning = {.warps = random.one_of({1, 2}), .cluster = 1};
    const int batch = random.one_of({1, 2, 3, 9, 40, 333});
    samples.push_back(sample(spec, batch, random.between(1, std::max(3000 / batch, 40))));
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Attention, "no keys give zeros and one key gives its value") {
  for (const Spec::Tuning& tuning : merges) {
    prepare({.query_heads = 1, .kv_heads = 1, .head_dim = 64, .tuning = tuning}, 2, 3000);
    const auto with_empty = run({0, 300});
    CHECK(row(with_empty, 0) == std::vector<double>(64, 0));
    CHECK(std::ranges::all_of(row(with_empty, 1), [](double x) { return std::isfinite(x); }));
    CHECK(same_bits(run({0, 3000}), run({-5, 1e6})));  // lengths are clamped to the cache

    auto first_value = row(value_cache, 1);
    first_value.resize(64);
    CHECK(row(run({7, 1}), 1) == first_value);
  }
}

TEST_CASE_FIXTURE(Attention, "query head h reads KV head h over the group") {
  prepare({.query_heads = 28, .kv_heads = 4, .head_dim = 128}, 1, 1000);
  const auto index_of = [](std::int64_t span) {
    return [span](std::int64_t i, double /*noise*/) {
      return std::floor(static_cast<double>(i) / static_cast<double>(span));
    };
  };
  value_cache = random(spec.dtype, key_cache.shape, index_of(1000 * 128));
  CHECK(same_bits(run({1000}), random(spec.dtype, query.shape, index_of(7 * 128))));
}

TEST_CASE_FIXTURE(Attention, "a cache with keys before heads gives the same bits") {
  prepare({.query_heads = 6, .kv_heads = 3, .head_dim = 32}, 1, 500);
  const auto transposed = [&](const DeviceTensor& cache) {
    return random(spec.dtype, {1, 500, 3, 32}, [values = values_of(cache)](std::int64_t i, double /*noise*/) {
      return values[(i / 32 % 3 * 500 + i / 96) * 32 + i % 32];
    });
  };
  const auto keys = transposed(key_cache);
  const auto values = transposed(value_cache);
  CHECK(same_bits(run({query, keys.transpose(1, 2), values.transpose(1, 2)}), run({500})));
}

TEST_CASE_FIXTURE(Attention, "a cache of more than 2^31 elements works") {
  constexpr std::int64_t keys = (1 << 24) + 1024;
  prepare({.query_heads = 4, .kv_heads = 1, .head_dim = 128, .window = 1024}, 1, 1024);
  auto large = context.pool().allocate<bf16>(stream, {1, 1, keys, 128});
  stream.copy(large.view().slice(2, keys - 1024, keys).data, key_cache.data, key_cache.memory.bytes());
  const auto expected = run({query, key_cache, key_cache});
  CHECK(same_bits(run({query, large, large}), expected));

  spec.page_size = 1024;
  const auto pages = large.view().reshape({keys / 1024, 1, 1024, 128});
  CHECK(same_bits(run({.query = query,
                       .key_cache = pages,
                       .value_cache = pages,
                       .page_table = upload(DType::i32, {1, 1}, {1 << 14})}),
                  expected));
}

TEST_CASE_FIXTURE(Attention, "two shards merged equal the whole") {
  prepare({.dtype = DType::f16, .query_heads = 8, .kv_heads = 2, .head_dim = 64}, 3, 900);
  const auto parts = output(spec.dtype, {2, 3, 8, 64});
  const auto part_lse = output(DType::f32, {2, 3, 8});
  const auto op = DecodeAttention::compile(compiler, spec);
  for (const int shard : {0, 1}) {
    const auto of_shard = [&](const DeviceTensor& cache) {
      return cache.slice(2, shard == 0 ? 0 : 333, shard == 0 ? 333 : 900);
    };
    op.execute(stream, {.query = query,
                        .key_cache = of_shard(key_cache),
                        .value_cache = of_shard(value_cache),
                        .output = parts.slice(0, shard, shard + 1).reshape(query.shape),
                        .lse = part_lse.slice(0, shard, shard + 1).reshape({3, 8})});
  }
  const auto merged = output(spec.dtype, query.shape);
  MergeAttention::compile(compiler, {spec.dtype, 8, 64}).execute(stream, {parts, part_lse, merged});

  const auto whole = values_of(run({900, 900, 900}));
  const auto shards = values_of(parts);
  const auto got = values_of(merged);
  int wrong = 0;
  for (std::size_t i = 0; i < whole.size(); ++i) {
    // The shards, their merge and the whole are each rounded once.
    const double largest = std::max(std::abs(shards[i]), std::abs(shards[whole.size() + i]));
    wrong += !(std::abs(got[i] - whole[i]) <= 3 * ops::half_ulp(spec.dtype, largest) + 1e-6);
  }
  CHECK(wrong == 0);
}

TEST_CASE_FIXTURE(Attention, "results repeat and with batch_invariant ignore the rest of the batch") {
  prepare({.dtype = DType::f16, .query_heads = 32, .kv_heads = 4, .head_dim = 128}, 4, 2100);
  CHECK(same_bits(run({2100, 5, 1777, 600}), run({2100, 5, 1777, 600})));

  spec.batch_invariant = true;
  const auto alone = run({query.slice(0, 2, 3), key_cache.slice(0, 2, 3).slice(2, 0, 1777),
                          value_cache.slice(0, 2, 3).slice(2, 0, 1777)});
  CHECK(row(run({2100, 5, 1777, 600}), 2) == values_of(alone));
  CHECK(row(run({0, 1300, 1777, 2100}), 2) == values_of(alone));
}

TEST_CASE_FIXTURE(Attention, "one graph serves growing sequences and needs a workspace") {
  prepare({.query_heads = 8, .kv_heads = 4, .head_dim = 64, .tuning = {.cluster = 1}}, 2, 3000);
  const auto op = DecodeAttention::compile(compiler, spec);
  auto lengths = context.pool().allocate<std::int32_t>(stream, 2);
  const auto result = output(spec.dtype, query.shape);
  Spec::Args args{query, key_cache, value_cache, result, lengths};
  CHECK_ERROR(InvalidArgument, "workspace is missing",
              Graph::capture(stream, [&] { op.execute(stream, args); }));

  auto workspace = context.pool().allocate<std::uint8_t>(stream, op.workspace_bytes(args));
  args.workspace = workspace;
  const Graph graph = Graph::capture(stream, [&] { op.execute(stream, args); });
  for (const int length : {1, 64, 65, 3000}) {
    lengths.upload(stream, std::vector{length, length / 3});
    graph.launch(stream);
    CHECK(same_bits(result, run({1.0 * length, std::floor(length / 3.0)})));
  }

  args.workspace = {};
  stream.fill(result.data, std::byte{0}, result.memory.bytes());
  op.execute(stream, args);
  CHECK(same_bits(result, run({3000, 1000})));
}

TEST_SUITE_END();

}  // namespace kjit::test
