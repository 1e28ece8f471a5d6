#include "ops/matrix/dot.hpp"
#include "support/gpu.hpp"
#include "support/weights.hpp"

namespace kjit::test {
namespace {

struct Calibration : Gpu {
  GramAccumulator gram_of(const DeviceTensor& x) const {
    GramAccumulator gram{compiler, stream, static_cast<int>(x.shape[1])};
    gram.add(stream, x);
    return gram;
  }

  /// Of the one row [1, 1, 0, ...], but with another product of the two.
  GramAccumulator gram_with(float product) const {
    std::vector<double> row{1, 1};
    row.resize(32);
    GramAccumulator gram = gram_of(upload(DType::bf16, {1, 32}, row));
    stream.copy(static_cast<float*>(gram.packed(stream).data) + 1, &product, sizeof product);
    return gram;
  }

  double output_error(const PackedWeights& packed, const DeviceTensor& weight, const DeviceTensor& x) const {
    const ops::PackedShape shape{packed.spec()};
    std::vector<double> change = dequantize(shape, packed.unpack());
    std::ranges::transform(change, values_of(weight), change.begin(), std::minus{});
    double sum = 0;
    for (const ops::Expected& y : ops::multiply_rows(values_of(x), change, shape.inputs, 0))
      sum += y.value * y.value;
    return std::sqrt(sum);
  }

  quant::Gptq gptq{compiler};
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Calibration, "GPTQ beats rounding to nearest on correlated inputs") {
  constexpr int inputs = 352;
  const auto correlated = [](std::int64_t index, double noise) {
    return noise / 2 + registry::noise_at(9, index / inputs * 8 + index % 8);
  };
  const GramAccumulator gram = gram_of(random(DType::bf16, {2048, inputs}, correlated));
  const DeviceTensor held_out = random(DType::bf16, {64, inputs}, correlated);
  const DeviceTensor weight = random(DType::f32, {70, inputs}, ops::normal);
  const std::vector<double> values = values_of(weight);
  const std::vector<float> on_host(values.begin(), values.end());
  for (const WeightFormat& format : every_width_and_sparsity(Random{1})) {
    const auto [weights, damping] = gptq.quantize(stream, weight, gram, format);
    CHECK(damping == 0.01);
    CHECK(output_error(weights, weight, held_out) <
          0.8 * output_error(PackedWeights::from_floats(host_matrix(on_host, 70), format), weight, held_out));

    const TempDir folder;
    gptq.quantize(stream, weight, gram, format).weights.save(folder / "device");
    pack(ops::PackedShape{weights.spec()}, weights.unpack()).save(folder / "host");
    CHECK((read_text(folder / "device") == read_text(folder / "host")));
  }
}

TEST_CASE_FIXTURE(Calibration, "GPTQ copes with a poor H or says what is wrong") {
  const DeviceTensor weight = random(DType::bf16, {3, 32}, ops::normal);
  const WeightFormat format{.bits = 8, .sparsity = Sparsity::none};
  const auto [weights, damping] = gptq.quantize(stream, weight, gram_with(1), format);
  CHECK(damping == 0.01);
  const std::vector<double> original = values_of(weight);
  const std::vector<double> rounded = dequantize(ops::PackedShape{weights.spec()}, weights.unpack());
  for (std::size_t i = 0; i < original.size(); ++i) CHECK(std::abs(rounded[i] - original[i]) < 0.03);
  CHECK(gptq.quantize(stream, weight, gram_with(1)).damping == 0.01);

  const CapturedLog log;
  CHECK(gptq.quantize(stream, weight, gram_with(1.03F), format).damping == 1);
  CHECK_CONTAINS(log.text, "raised to 1");
  CHECK_ERROR(InvalidArgument, "positive definite", gptq.quantize(stream, weight, gram_with(9), format));
  CHECK_ERROR(InvalidArgument, "row 0 of H is not finite",
              gptq.quantize(stream, weight, gram_with(NAN), format));
  CHECK_ERROR(InvalidArgument, "add the layer's inputs",
              gptq.quantize(stream, weight, {compiler, stream, 32}, format));
  CHECK_ERROR(InvalidArgument, "weight: expected shape [3, 64]",
              gptq.quantize(stream, weight, {compiler, stream, 64}, format));
  CHECK_ERROR(InvalidArgument, "weight: row 0",
              gptq.quantize(stream, output(DType::bf16, {3, 32}), gram_with(1), format));
}

TEST_SUITE_END();

}  // namespace kjit::test
