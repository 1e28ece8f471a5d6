#include "ops/quant/quant_linear.hpp"
#include "support/bind.hpp"
#include "support/fake_driver.hpp"
#include "support/weights.hpp"

namespace kjit::test {
namespace {

using ops::PackedShape;

fs::path fixture() { return build_dir() / "fixtures/packed-weights-1.safetensors"; }

bool round_trips(const PackedShape& shape, const PackedWeights::Unpacked& weights) {
  const auto [integers, scales] = pack(shape, weights).unpack();
  return integers == weights.integers && scales == weights.scales;
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("every pair of values in every 2:4 pattern round-trips") {
  for (const int bits : {4, 6, 8}) {
    const int values = 1 << bits;
    PackedWeights::Unpacked weights{.scales = std::vector<float>(values, 1)};
    for (int pair = 0; pair < values * values; ++pair) {
      for (const auto& [first, second] : {std::pair{0, 1}, {0, 2}, {0, 3}, {1, 2}, {1, 3}, {2, 3}}) {
        const auto four = weights.integers.insert(weights.integers.end(), 4, 0);
        four[first] = static_cast<std::int8_t>(pair / values - values / 2);
        four[second] = static_cast<std::int8_t>(pair % values - values / 2);
      }
    }
    for (const Sparsity sparsity : {Sparsity::two_of_four, Sparsity::none})
      CHECK(round_trips({{DType::bf16, bits, sparsity, 0}, values, 24 * values}, weights));
  }
}

TEST_CASE("weights of any format and shape round-trip through memory and a file") {
  Random random{1};
  const TempDir folder;
  for (unsigned trial = 0; trial < 5; ++trial) {
    for (const WeightFormat& format : every_width_and_sparsity(Random{trial})) {
      const PackedShape shape{format, random.between(1, 140), 32 * random.between(1, 9)};
      const auto weights = random_integers(shape, random, 0x1p-7F);
      CHECK(round_trips(shape, weights));
      pack(shape, weights).save(folder / "w");
      const PackedWeights loaded = PackedWeights::load(folder / "w");
      CHECK(dequantize(PackedShape{loaded.spec()}, loaded.unpack()) == dequantize(shape, weights));
    }
  }
}

TEST_CASE("floats keep the largest two of four and go to the nearest integer") {
  std::vector<float> weight{1.2F, -14, 0.9F, 3.1F, 5, 5, 5, 5, 0, 0, -2.9F, 0};
  weight.resize(64);
  const WeightFormat format{DType::f16, 4, Sparsity::two_of_four, 32};
  auto [integers, scales] = PackedWeights::from_floats(host_matrix(weight, 1), format).unpack();
  integers.resize(12);
  CHECK(integers == std::vector<std::int8_t>{0, -7, 0, 2, 2, 2, 0, 0, 0, 0, -1, 0});
  CHECK(scales == std::vector<float>{2, 0});

  weight[37] = NAN;
  CHECK_ERROR(InvalidArgument, "row 1, column 5", PackedWeights::from_floats(host_matrix(weight, 2), format));
  weight[37] = 1e5;
  CHECK_ERROR(InvalidArgument, "for f16", PackedWeights::from_floats(host_matrix(weight, 2), format));
}

TEST_CASE("integers that the format cannot hold are refused with row and column") {
  const auto refusal = [](std::initializer_list<std::int32_t> from_column_8, float scale = 1) {
    std::vector<std::int32_t> integers(std::size_t{70} * 32);
    std::ranges::copy(from_column_8, &integers[66 * 32 + 8]);
    const std::vector<float> scales(70, scale);
    return message_of<InvalidArgument>([&] {
      PackedWeights::from_integers(host_matrix(integers, 70), host_matrix(scales, 70),
                                   {.sparsity = Sparsity::two_of_four});
    });
  };
  CHECK_CONTAINS(refusal({0, 32}), "row 66, column 9: 6 bits hold -32 to 31, got 32");
  CHECK_CONTAINS(refusal({-33}), "row 66, column 8");
  CHECK_CONTAINS(refusal({257}), "row 66, column 8");
  CHECK_CONTAINS(refusal({1, 0, 1, 1}), "row 66, column 11: a third non-zero among four breaks 2:4");
  CHECK_CONTAINS(refusal({}, 0.1F), "round the scales to bf16");
  CHECK_CONTAINS(refusal({}, NAN), "not finite");
}

TEST_CASE("a packed file of version 1 opens and is written the same today") {
  const PackedWeights loaded = PackedWeights::load(fixture());
  const auto weights = loaded.unpack();
  for (int i = 0; i < 2 * 32; ++i)
    CHECK(weights.integers.at(i) == (i % 4 == 0 || i % 4 == i / 4 % 4 ? i - 32 : 0));
  CHECK(weights.scales == std::vector<float>{0.5, 3});
  const TempDir folder;
  pack(PackedShape{loaded.spec()}, weights).save(folder / "w");
  CHECK(read_text(folder / "w") == read_text(fixture()));
}

TEST_CASE("zero points, FP8 and gates round-trip through a file") {
  Random random{4};
  std::vector<float> floats(std::size_t{96} * 160);
  for (float& value : floats) value = static_cast<float>(random.between(-50, 100)) / 64;
  const TempDir folder;
  for (const WeightFormat& format :
       {WeightFormat{DType::bf16, 4, Sparsity::none, 64, true, false, DType::f16, true},
        WeightFormat{DType::f16, 8, Sparsity::none, 0, true},
        WeightFormat{DType::bf16, 8, Sparsity::none, 128, false, true, {}, true},
        WeightFormat{DType::bf16, 8, Sparsity::none, 0, false, true}}) {
    PackedWeights::from_floats(host_matrix(floats, 96), format).save(folder / "w");
    const PackedWeights loaded = PackedWeights::load(folder / "w");
    const ops::PackedShape shape{loaded.spec()};
    CHECK(shape.outputs == (format.gated ? 48 : 96));
    const auto [integers, scales] = loaded.unpack();
    const std::vector<std::int8_t> zeros = loaded.unpack_zeros();
    double worst = 0;
    for (int i = 0; i < 96 * 160; ++i) {
      const int grid = i / 160 * shape.groups() + shape.layout.group_of(i % 160);
      const double weight =
          (ops::number_of(integers[i], ops::type_of(format)) - (format.fp8 ? 0 : zeros[grid])) * scales[grid];
      worst = std::max(
          worst, std::abs(weight - floats[i]) / (format.fp8 ? std::abs(floats[i]) / 8 + 1e-9 : scales[grid]));
    }
    CHECK(worst < 0.65);  // of a step, whose own rounding may leave the last weights past the grid's end
  }
}

TEST_CASE("a packed file of version 2 opens and is written the same today") {
  const fs::path file = build_dir() / "fixtures/packed-weights-2.safetensors";
  const PackedWeights loaded = PackedWeights::load(file);
  const auto [integers, scales] = loaded.unpack();
  for (int i = 0; i < 16 * 32; ++i) CHECK(integers[i] == i * 5 % 16 - 8);
  for (int row = 0; row < 16; ++row)
    CHECK(std::pair{scales[row], int{loaded.unpack_zeros()[row]}} ==
          std::pair{(row + 1025) / 1024.0F, row - 8});
  CHECK(loaded.spec().swiglu);
  const TempDir folder;
  loaded.save(folder / "w");
  CHECK(read_text(folder / "w") == read_text(file));
}

TEST_CASE("a packed file of version 3 opens and is written the same today") {
  const fs::path file = build_dir() / "fixtures/packed-weights-3.safetensors";
  const PackedWeights loaded = PackedWeights::load(file);
  const auto [codes, scales] = loaded.unpack();
  for (int i = 0; i < 2 * 32; ++i) CHECK(codes.at(i) == i * 5 % 16);
  CHECK(scales == std::vector<float>{0x1p-9F, 448, 0, 1.125});
  CHECK(loaded.unpack_row_scales() == std::vector{0.1F, 3.0F});
  const TempDir folder;
  loaded.save(folder / "w");
  CHECK(read_text(folder / "w") == read_text(file));
}

TEST_CASE("FP4 refuses codes and scales that it cannot hold") {
  const auto refusal = [](int group_size, int code, float scale) {
    const WeightFormat format{.bits = 4, .group_size = group_size, .fp4 = true};
    return message_of<InvalidArgument>([&] {
      PackedWeights::from_integers(host_matrix(std::vector(32, code), 1),
                                   host_matrix(std::vector(32 / group_size, scale), 1), format);
    });
  };
  CHECK_CONTAINS(refusal(16, 16, 1), "got 16");
  CHECK_CONTAINS(refusal(16, -1, 1), "got -1");
  CHECK_CONTAINS(refusal(16, 1, 1.0625), "scales: row 0");
  CHECK_CONTAINS(refusal(16, 1, -1), "scales: row 0");
  CHECK_CONTAINS(refusal(32, 1, 3), "scales: row 0");
  CHECK_CONTAINS(refusal(32, 1, 1024), "scales: row 0");
}

TEST_CASE("the newer formats' faults are named") {
  const auto refuses = [](std::string_view cause, const auto& change) {
    QuantLinearSpec spec{DType::bf16, 64, 16, 8, Sparsity::none};
    change(spec);
    CHECK_ERROR(InvalidArgument, cause, QuantLinear::compile(Compiler{Arch::sm_90a}, spec));
  };
  refuses("zero_points: they need a sparsity", [](auto& spec) {
    spec = {DType::bf16, 64, 16, 4, Sparsity::two_of_four}, spec.zero_points = true;
  });
  refuses("fp8: it needs 8 bits", [](auto& spec) { spec.fp8 = spec.zero_points = true; });
  refuses("FP8 takes 128 or 0", [](auto& spec) { spec.fp8 = true, spec.group_size = 32; });
  refuses("fp8 goes with FP8 weights", [](auto& spec) { spec.activation = Activation::fp8; });
  refuses("out_features", [](auto& spec) { spec.residual = true, spec.out_features = 12; });
  refuses("f16 takes only its own",
          [](auto& spec) { spec.dtype = DType::f16, spec.scale_dtype = DType::f32; });

  const std::vector<std::int8_t> integers(32);
  const std::vector<float> scale{1};
  CHECK_ERROR(InvalidArgument, "zeros: row 0, column 0: 4 bits hold -8 to 7, got 8",
              PackedWeights::from_integers(host_matrix(integers, 1), host_matrix(scale, 1),
                                           {DType::bf16, 4, Sparsity::none, 32, true},
                                           host_matrix(std::vector{8}, 1)));
}

TEST_CASE("a damaged packed file is refused with the cause") {
  const TempDir folder;
  const std::string whole = read_text(fixture());
  const auto load_with = [&](std::size_t place, std::string_view bytes) {
    return PackedWeights::load(folder.write("bad", std::string{whole}.replace(place, bytes.size(), bytes)));
  };
  CHECK_ERROR(FileError, "truncated",
              PackedWeights::load(folder.write("cut", whole.substr(0, whole.size() - 1))));
  CHECK_ERROR(FileError, "kjit-packed-weights",
              PackedWeights::load(build_dir() / "fixtures/gram-1.safetensors"));
  CHECK_ERROR(FileError, "update kjit", load_with(whole.find(R"("version":"1")"), R"("version":"4")"));
  CHECK_ERROR(FileError, "bits: expected 4, 6 or 8", load_with(whole.find(R"("bits":"6")"), R"("bits":"5")"));
  CHECK_ERROR(FileError, "expected I32 [1, 384]", load_with(whole.find(R"("bits":"6")"), R"("bits":"4")"));
  CHECK_ERROR(FileError, "word 511 of weight is no 2:4 pattern", load_with(whole.size() - 129, "\x45"));
  CHECK_ERROR(FileError, "not finite", load_with(whole.size() - 2, "\xff\xff"));
}

TEST_CASE("bad quantised layers are refused by name") {
  const auto plan = [](const QuantLinearSpec& spec) {
    return ops::Definition<QuantLinearSpec>::plan(spec, Arch::sm_90a);
  };
  CHECK_ERROR(InvalidArgument, "in_features", plan({.in_features = 48, .out_features = 1}));
  CHECK_ERROR(InvalidArgument, "group_size", plan({.in_features = 32, .out_features = 1, .group_size = 16}));
  CHECK_ERROR(InvalidArgument, "integer activations need 0",
              plan({.in_features = 32, .out_features = 1, .activation = Activation::int8}));
  CHECK_ERROR(InvalidArgument, "int4 activations need 4",
              plan({.in_features = 32, .out_features = 1, .group_size = 0, .activation = Activation::int4}));
  CHECK_ERROR(
      InvalidArgument, "overflow",
      plan({.in_features = 1 << 18, .out_features = 1, .group_size = 0, .activation = Activation::int8}));
  const auto bind_words = [](int words) {
    bind(QuantLinearSpec{.in_features = 32, .out_features = 1},
         {.x = tensor({1, 32}), .weight = tensor({1, words}, DType::i32)});
  };
  CHECK_ERROR(InvalidArgument, "weight: expected shape [1, 768]", bind_words(384));
  CHECK_ERROR(InvalidArgument, "packed for bits 6, sparsity 2:4, and the spec has bits 6, sparsity none",
              bind_words(512));
}

TEST_CASE("nothing is pruned unless that is asked for") {
  const std::vector<float> ones(32, 1);
  const ConstTensorView weight{ones.data(), DType::f32, host_device, {1, 32}};
  const CapturedLog log;
  for (const PackedWeights& packed :
       {PackedWeights::from_floats(weight), PackedWeights::from_floats(weight, {.bits = 8})})
    CHECK(std::ranges::count(packed.unpack().integers, 0) == 0);
  CHECK(QuantLinearSpec{}.sparsity == Sparsity::none);
  CHECK(log.text.empty());
}

TEST_CASE("released INT6 2:4 weights are not read as dense INT4, whose tensors have their shapes") {
  const FakeDriver driver;
  const Context gpu;
  const Stream stream{gpu};
  const auto weights = PackedWeights::load(build_dir() / "fixtures/packed-weights-1.safetensors")
                           .to_device(gpu.pool(), stream);
  QuantLinearSpec spec = weights.spec();
  REQUIRE((spec.bits == 6 && spec.sparsity == Sparsity::two_of_four));
  const auto bind_to = [&] {
    bind(spec, {tensor({1, spec.in_features}, spec.dtype), weights.weight(), weights.scales(),
                tensor({1, spec.out_features}, spec.dtype)});
  };
  CHECK_NOTHROW(bind_to());
  spec.bits = 4;
  spec.sparsity = Sparsity::none;
  CHECK_ERROR(InvalidArgument, "packed for bits 6, sparsity 2:4", bind_to());
}

TEST_SUITE_END();

}  // namespace kjit::test
