#include "ops/matrix/linear.hpp"
#include "support/gpu.hpp"

namespace kjit::test {
namespace {

using Samples = std::vector<ops::Sample<Json>>;

/// Each of `choices` has a bit for bias, residual, SwiGLU and f32 output.
Samples with_epilogues(std::initializer_list<int> choices, Random random) {
  Samples samples;
  for (const int bits : choices) {
    const LinearSpec spec{.dtype = random.one_of({DType::bf16, DType::f16}),
                          .in_features = 8 * random.between(1, 90),
                          .out_features = 8 * random.between(1, 50),
                          .bias = (bits & 1) != 0,
                          .residual = (bits & 2) != 0,
                          .swiglu = (bits & 4) != 0,
                          .output_dtype = (bits & 8) != 0 ? std::optional{DType::f32} : std::nullopt};
    for (const int most : {16, 400})
      samples.push_back({ops::spec_to_json(spec), {{"rows", random.between(1, most)}}});
  }
  return samples;
}

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "linear matches float64 with every epilogue") {
  check_parity(with_epilogues({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, Random{1}));
}

TEST_CASE_FIXTURE(Gpu, "linear's sm_80 code matches float64") {
  use_sm_80();
  check_parity(with_epilogues({0, 7, 9, 14}, Random{2}));
}

TEST_CASE_FIXTURE(Gpu, "linear matches float64 in every tile width and split") {
  Random random{3};
  Samples samples;
  for (const int features : {64, 128, 192}) {
    for (const int rows : {8, 16, 32, 64, 96, 128, 136, 176, 192, 208, 256}) {
      if (features == 192 && (rows < 96 || compiler.arch() != Arch::sm_90a)) continue;
      const int splits = compiler.arch() == Arch::sm_90a ? random.between(2, 8) : 1;
      for (const int count : {1, splits}) {
        const LinearSpec spec{.in_features = 584,
                              .out_features = 200,
                              .bias = true,
                              .residual = true,
                              .swiglu = true,
                              .tuning = {features, rows, count}};
        samples.push_back({ops::spec_to_json(spec), {{"rows", 2 * rows - 3}}});
      }
    }
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "linear matches float64 when a block takes many tiles") {
  const LinearSpec spec{.in_features = 72, .out_features = 2696};
  const LinearSpec deep{
      .in_features = 392, .out_features = 2696, .bias = true, .residual = true, .tuning = {128, 256, 1}};
  check_parity({{ops::spec_to_json(spec), {{"rows", 2500}}},
                {ops::spec_to_json(deep), {{"rows", 1650}}},
                {ops::spec_to_json(LinearSpec{.in_features = 72,
                                              .out_features = 2696,
                                              .residual = true,
                                              .swiglu = true,
                                              .tuning = {128, 176, 1}}),
                 {{"rows", 700}}},
                {ops::spec_to_json(LinearSpec{.in_features = 72, .out_features = 50008}), {{"rows", 5}}}});
}

TEST_CASE_FIXTURE(Gpu, "an f32 output can be its own residual") {
  LinearSpec spec{.in_features = 72, .out_features = 136, .output_dtype = DType::f32};
  const DeviceTensor x = random(DType::bf16, {70, 72});
  const DeviceTensor weight = random(DType::bf16, {136, 72});
  const DeviceTensor product = output(DType::f32, {70, 136});
  const DeviceTensor y = random(DType::f32, product.shape);
  std::vector<double> sums = values_of(y);
  Linear::compile(compiler, spec).execute(stream, {x, weight, product});
  spec.residual = true;
  Linear::compile(compiler, spec).execute(stream, {.x = x, .weight = weight, .y = y, .residual = y});
  std::ranges::transform(sums, values_of(product), sums.begin(),
                         [](double a, double b) { return static_cast<float>(a + b); });
  CHECK((values_of(y) == sums));
}

TEST_CASE_FIXTURE(Gpu, "a chain of layers in a graph gives the bits of the same layers run one by one") {
  constexpr int width = 1024;
  const auto layer =
      Linear::compile(compiler, {.in_features = width, .out_features = width, .residual = true});
  const auto small = [](std::int64_t /*index*/, double noise) { return noise / 100; };
  const DeviceTensor weight = random(DType::bf16, {width, width}, small);
  for (const int rows : {1, 130}) {
    const DeviceTensor start = random(DType::bf16, {2, rows, width});
    const auto run = [&](const DeviceTensor& state, bool wait) {
      stream.copy(state.data, start.data, start.memory.bytes());
      for (int i = 0; i < 12; ++i) {
        const TensorView y = state.slice(0, i % 2, i % 2 + 1);
        layer.execute(stream,
                      {.x = state.slice(0, 1 - i % 2, 2 - i % 2), .weight = weight, .y = y, .residual = y});
        if (wait) stream.synchronize();
      }
    };
    const DeviceTensor one_by_one = output(DType::bf16, start.shape);
    const DeviceTensor chained = output(DType::bf16, start.shape);
    run(one_by_one, true);
    Graph::capture(stream, [&] { run(chained, false); }).launch(stream);
    CHECK(same_bits(one_by_one, chained));
    CHECK_FALSE(same_bits(start, chained));
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
