#include "ops/quant/quant_linear.hpp"
#include "ops/matrix/dot.hpp"
#include "support/gpu.hpp"
#include "support/weights.hpp"

namespace kjit::test {
namespace {

using Samples = std::vector<ops::Sample<Json>>;

constexpr WeightFormat sparse{.bits = 6, .sparsity = Sparsity::two_of_four};

QuantLinearSpec layer(const WeightFormat& format, Activation activation, int inputs, int outputs) {
  const int group_size = activation == Activation::floating ? format.group_size : 0;
  return {format.dtype, inputs, outputs, format.bits, format.sparsity, group_size, activation};
}

Samples every_format(unsigned seed) {
  Random random{seed};
  Samples samples;
  for (const WeightFormat& format : every_width_and_sparsity(random)) {
    for (const Activation activation : {Activation::floating, Activation::int8, Activation::int4}) {
      if (activation == Activation::int4 && format.bits != 4) continue;
      QuantLinearSpec spec = layer(format, activation, 32 * random.between(1, 30),
                                   random.one_of({1, 8}) * random.between(1, 70));
      spec.bias = random.coin();
      if (random.coin()) spec.output_dtype = DType::f32;
      for (const int most : {16, 100, 400})
        samples.push_back({ops::spec_to_json(spec), {{"rows", random.between(1, most)}}});
    }
  }
  return samples;
}

/// The formats of published checkpoints, each with any epilogue.
Samples published_formats(unsigned seed) {
  using enum Activation;
  Random random{seed};
  const auto integers = [](int bits, int group_size, bool zero_points, DType scale,
                           Activation activation = floating) {
    return QuantLinearSpec{.bits = bits,
                           .sparsity = Sparsity::none,
                           .group_size = group_size,
                           .activation = activation,
                           .zero_points = zero_points,
                           .scale_dtype = scale};
  };
  const auto e4m3s = [](DType dtype, int group_size, Activation activation) {
    return QuantLinearSpec{.dtype = dtype,
                           .bits = 8,
                           .sparsity = Sparsity::none,
                           .group_size = group_size,
                           .activation = activation,
                           .fp8 = true,
                           .scale_dtype = DType::f32};
  };
  QuantLinearSpec half = integers(8, 64, true, DType::f16);
  half.dtype = DType::f16;
  Samples samples;
  for (QuantLinearSpec spec :
       {integers(4, 32, true, DType::f16), integers(4, 128, true, DType::bf16),
        integers(6, 64, true, DType::f32), integers(8, 128, true, DType::f16),
        integers(8, 0, true, DType::f16), integers(8, 0, false, DType::f32, int8), half,
        layer(sparse, floating, 0, 0), e4m3s(DType::bf16, 128, floating), e4m3s(DType::f16, 0, floating),
        e4m3s(DType::bf16, 0, fp8), e4m3s(DType::f16, 128, fp8),
        QuantLinearSpec{.bits = 4, .group_size = 16, .fp4 = true},
        QuantLinearSpec{.bits = 4, .group_size = 32, .fp4 = true}}) {
    spec.in_features = 32 * random.between(1, 40);
    spec.out_features = 16 * random.between(1, 20);
    spec.bias = random.coin();
    spec.residual = random.coin();
    spec.reordered = spec.activation == floating && random.coin();
    (random.coin() ? spec.swiglu : spec.geglu) = random.coin();
    for (const int most : {16, 100, 400})
      samples.push_back({ops::spec_to_json(spec), {{"rows", random.between(1, most)}}});
    samples.push_back({ops::spec_to_json(ops::Definition<QuantLinearSpec>::plain(spec)),
                       {{"rows", random.between(1, 20)}}});
  }
  return samples;
}

QuantLinearSpec fp8_layer(int group_size, int inputs, int outputs) {
  return {.in_features = inputs,
          .out_features = outputs,
          .bits = 8,
          .sparsity = Sparsity::none,
          .group_size = group_size,
          .activation = Activation::fp8,
          .fp8 = true};
}

struct Layers : Gpu {
  std::vector<double> run(const QuantLinearSpec& spec, const PackedWeights& weights,
                          const DeviceTensor& x) const {
    const PackedWeights on_gpu = weights.to_device(context.pool(), stream);
    const DeviceTensor y = output(spec.output_dtype.value_or(spec.dtype), {x.shape[0], spec.out_features});
    QuantLinear::compile(compiler, spec).execute(stream, {x, on_gpu.weight(), on_gpu.scales(), y});
    return values_of(y);
  }

  double largest_error(QuantLinearSpec spec, const PackedWeights::Unpacked& weights,
                       const DeviceTensor& x) const {
    const ops::PackedShape shape{spec};
    spec.output_dtype = DType::f32;
    const std::vector<double> y = run(spec, pack(shape, weights), x);
    const auto expected = ops::multiply_rows(values_of(x), dequantize(shape, weights), shape.inputs, 0);
    double largest = 0;
    for (std::size_t i = 0; i < y.size(); ++i)
      largest = std::isfinite(y[i]) ? std::max(largest, std::abs(y[i] - expected[i].value)) : HUGE_VAL;
    return largest;
  }

  Random choices{5};
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "quant_linear matches float64 in every format") { check_parity(every_format(1)); }

TEST_CASE_FIXTURE(Gpu, "quant_linear's sm_80 code matches float64") {
  use_sm_80();
  check_parity(every_format(2));
}

TEST_CASE_FIXTURE(Gpu, "published formats match float64 with any epilogue") {
  check_parity(published_formats(4));
}

TEST_CASE_FIXTURE(Gpu, "published formats match float64 in the code for sm_80 and sm_89") {
  use_sm_80();
  Samples samples = published_formats(5);
  check_parity(samples);
  use_code_for(Arch::sm_89);
  std::erase_if(samples, [](const auto& sample) { return sample.spec.at("activation") != Json{"fp8"}; });
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "quant_linear matches float64 in every tile width and split") {
  Random random{3};
  Samples samples;
  for (QuantLinearSpec spec :
       {layer(sparse, Activation::floating, 1312, 200), layer(sparse, Activation::int8, 1312, 200),
        layer({DType::bf16, 4, Sparsity::none}, Activation::floating, 1312, 200), fp8_layer(0, 1312, 200),
        fp8_layer(128, 1312, 200)}) {
    for (const int features : {64, 128}) {
      for (const int rows : {8, 16, 32, 64, 96, 128, 176, 256}) {
        const bool split = compiler.arch() == Arch::sm_90a && random.coin();
        spec.tuning = {features, rows, split ? random.between(2, 8) : 1, random.between(2, 5)};
        samples.push_back({ops::spec_to_json(spec), {{"rows", 2 * rows - 3}}});
      }
    }
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "the kernel for many rows of FP8 blocks matches float64") {
  if (compiler.arch() != Arch::sm_90a) return;
  Samples samples;
  for (auto [spec, rows] : {std::pair{fp8_layer(128, 672, 336), 301},
                            {fp8_layer(128, 96, 75), 3},
                            {fp8_layer(128, 192, 2400), 2050}}) {
    spec.tuning.tile_features = 256;
    spec.bias = rows < 1000;
    spec.residual = spec.swiglu = rows == 301;
    samples.push_back({ops::spec_to_json(spec), {{"rows", rows}}});
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "quant_linear matches float64 at large sizes") {
  Samples samples;
  for (const auto& [inputs, outputs, rows] :
       {std::tuple{10944, 136, 1}, {10944, 136, 130}, {352, 1160, 4095}, {96, 40008, 5}}) {
    for (const QuantLinearSpec& spec :
         {layer(sparse, Activation::floating, inputs, outputs),
          layer(sparse, Activation::int8, inputs, outputs), fp8_layer(128, inputs, outputs)})
      samples.push_back({ops::spec_to_json(spec), {{"rows", rows}}});
  }
  QuantLinearSpec many_tiles = fp8_layer(0, 672, 2696);
  many_tiles.residual = true;
  many_tiles.tuning = {128, 256, 1};
  samples.push_back({ops::spec_to_json(many_tiles), {{"rows", 1650}}});
  check_parity(samples);
}

TEST_CASE_FIXTURE(Layers, "the plain kernel is within 1e-5 of float64") {
  for (const WeightFormat& format : every_width_and_sparsity(choices)) {
    QuantLinearSpec spec = layer(format, Activation::floating, 10944, 70);
    spec.tensor_cores = false;
    const ops::PackedShape shape{spec};
    const auto weights = random_integers(shape, choices, 0x1p-8F / static_cast<float>(shape.layout.offset()));
    const double error = largest_error(spec, weights, random(format.dtype, {9, 10944}, ops::normal));
    MESSAGE(to_json(spec), ": ", error);
    CHECK(error <= 1e-5);
  }
}

TEST_CASE_FIXTURE(Layers, "integer sums are exact") {
  for (const auto& [bits, activation] : {std::pair{6, Activation::int8}, {4, Activation::int4}}) {
    QuantLinearSpec spec = layer({.bits = bits, .sparsity = Sparsity::two_of_four}, activation, 10944, 72);
    const auto weights = random_integers(ops::PackedShape{spec}, choices, 1);
    const double most = ops::largest_activation(activation);
    const auto whole = [most](std::int64_t /*index*/, double noise) {
      return std::clamp(std::round(noise * most), -most, most);
    };
    for (const bool tensor_cores : {true, false}) {
      spec.tensor_cores = tensor_cores;
      for (const int rows : {3, 150})
        CHECK(largest_error(spec, weights, random(DType::bf16, {rows, 10944}, whole)) == 0);
    }
  }
}

TEST_CASE_FIXTURE(Layers, "FP8's long sums lose no more than its short ones") {
  for (const int group_size : {0, 128}) {
    QuantLinearSpec spec = fp8_layer(group_size, 32768, 64);
    spec.output_dtype = DType::f32;
    spec.tuning.splits = 1;
    const std::vector weights(std::size_t{64} * 32768, e4m3{1});
    const std::vector<float> scales(std::size_t{64} * ops::PackedShape{spec}.groups(), 1);
    const PackedWeights packed =
        PackedWeights::from_integers(host_matrix(weights, 64), host_matrix(scales, 64), ops::format_of(spec));
    const auto ones = [](std::int64_t /*index*/, double /*noise*/) { return 1; };
    for (const double y : run(spec, packed, random(DType::bf16, {200, 32768}, ones)))
      CHECK(y == doctest::Approx(32768).epsilon(1e-3));
  }
}

TEST_CASE_FIXTURE(Layers, "rms_norm rounds to FP8 as quant_linear would") {
  for (const int group_size : {0, 128}) {
    const QuantLinearSpec spec = fp8_layer(group_size, 1056, 80);
    const std::vector<double> values = values_of(random(DType::bf16, {80, 1056}));
    const std::vector<float> weights(values.begin(), values.end());
    const PackedWeights packed = PackedWeights::from_floats(host_matrix(weights, 80), ops::format_of(spec))
                                     .to_device(context.pool(), stream);
    const DeviceTensor x = random(DType::bf16, {37, 1056});
    const DeviceTensor normed = output(DType::bf16, x.shape);
    const DeviceTensor bytes = output(DType::e4m3, x.shape);
    const DeviceTensor scales = output(DType::f32, {group_size == 0 ? 1 : 9, 40});
    const DeviceTensor y = output(DType::bf16, {37, 80});
    RmsNorm::compile(compiler, {.hidden = 1056, .weight = NormWeight::none})
        .execute(stream, {.x = x, .y = normed});
    RmsNorm::compile(compiler,
                     {.hidden = 1056, .weight = NormWeight::none, .fp8 = true, .group_size = group_size})
        .execute(stream, {.x = x, .y = bytes, .scales = scales});
    QuantLinear::compile(compiler, spec)
        .execute(
            stream,
            {.x = bytes, .weight = packed.weight(), .scales = packed.scales(), .y = y, .x_scales = scales});
    CHECK(values_of(y) == run(spec, packed, normed));
  }
}

TEST_CASE_FIXTURE(Layers, "a quantised row that is zero or not finite affects itself alone") {
  const QuantLinearSpec spec = layer(sparse, Activation::int8, 32, 8);
  const ops::PackedShape shape{spec};
  std::vector<double> x(std::size_t{4} * 32);
  x[32] = NAN;
  x[64] = INFINITY;
  x[96] = 1;
  const auto y = run(spec, pack(shape, random_integers(shape, choices, 1)), upload(DType::bf16, {4, 32}, x));
  for (int i = 0; i < 32; ++i) CHECK((i < 8 ? y[i] == 0 : std::isfinite(y[i]) == (i >= 24)));
}

TEST_CASE_FIXTURE(Layers, "quant_linear gives the same bits on every run") {
  const QuantLinearSpec spec = layer(sparse, Activation::floating, 4096, 1024);
  const ops::PackedShape shape{spec};
  const PackedWeights weights = pack(shape, random_integers(shape, choices, 0x1p-10F));
  for (const int rows : {1, 128, 1100}) {
    const DeviceTensor x = random(DType::bf16, {rows, 4096});
    const std::vector<double> first = run(spec, weights, x);
    for (int again = 0; again < 4; ++again) CHECK(run(spec, weights, x) == first);
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
