#include "ops/rotary/rope.hpp"
#include "support/gpu.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "an f16 row of 300s normalises to ones") {
  const auto x = upload(DType::f16, {1, 3584}, std::vector<double>(3584, 300));
  RmsNorm::compile(compiler, {.dtype = DType::f16, .hidden = 3584, .weight = NormWeight::none})
      .execute(stream, {.x = x, .y = x});
  CHECK(values_of(x) == std::vector<double>(3584, 1));
}

TEST_CASE_FIXTURE(Gpu, "rms_norm gives the same bits under any tuning and in place") {
  const Dims shape{9, 1000};
  const auto weight = random(DType::f32, {1000});
  const auto x = random(DType::f32, shape);
  const auto residual = random(DType::f32, shape);
  const auto y = output(DType::f32, shape);
  const auto sum = output(DType::f32, shape);
  RmsNormSpec spec{.dtype = DType::f32, .hidden = 1000, .residual = true, .tuning = {32, 4}};
  RmsNorm::compile(compiler, spec).execute(stream, {x, weight, y, residual, sum});
  spec.tuning = {512, 32};
  RmsNorm::compile(compiler, spec).execute(stream, {x, weight, x, residual, residual});
  CHECK(same_bits(x, y));
  CHECK(same_bits(residual, sum));
}

TEST_CASE_FIXTURE(Gpu, "rows more than 2^31 elements apart are reached") {
  constexpr std::int64_t far = (1LL << 31) + 64;
  auto memory = context.pool().allocate<bf16>(stream, far + 64);
  const auto x = random(DType::bf16, {2, 64});
  const auto near = output(DType::bf16, {2, 64});
  const auto back = output(DType::bf16, {2, 64});
  const TensorView apart{memory.data(), DType::bf16, 0, {2, 64}, {far, 1}};
  const auto norm = RmsNorm::compile(compiler, {.hidden = 64, .weight = NormWeight::none});
  const auto rope = Rope::compile(compiler, {.heads = 1, .head_dim = 64});
  norm.execute(stream, {.x = x, .y = apart});
  rope.execute(stream, {.x = apart, .y = back});
  norm.execute(stream, {.x = x, .y = near});
  rope.execute(stream, {.x = near, .y = near});
  CHECK(same_bits(near, back));
}

TEST_CASE_FIXTURE(Gpu, "pair 0 at position 131071 is exact") {
  std::vector<double> head(128);
  head[0] = 1;
  const auto x = upload(DType::f32, {1, 1, 128}, head);
  Rope::compile(compiler, {.dtype = DType::f32, .heads = 1, .head_dim = 128})
      .execute(stream, {.x = x, .y = x, .start_position = 131071});
  CHECK(std::abs(values_of(x)[0] - -0.817983) < 1e-6);
  CHECK(std::abs(values_of(x)[64] - -0.575242) < 1e-6);
}

TEST_CASE_FIXTURE(Gpu, "every pair stays within rounding up to position 2^20") {
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    check_parity(
        {{ops::spec_to_json(RopeSpec{.dtype = dtype, .heads = 1, .head_dim = 128}), {{"tokens", 4096}}}});
    check_parity(
        {{ops::spec_to_json(RopeSpec{.dtype = dtype, .heads = 1, .head_dim = 4}), {{"tokens", 1 << 20}}}});
  }
}

TEST_CASE_FIXTURE(Gpu, "elements that do not turn pass through even beside infinity") {
  const auto x = upload(DType::bf16, {1, 8}, {1, 2, 3, HUGE_VAL, 5, 6, 7, 8});
  Rope::compile(compiler, {.heads = 1, .head_dim = 8, .rotary_dim = 6, .pairing_dim = 8, .scale = 2})
      .execute(stream, {.x = x, .y = x});
  CHECK(values_of(x) == std::vector<double>{2, 4, 6, HUGE_VAL, 10, 12, 14, 8});
}

TEST_SUITE_END();

}  // namespace kjit::test
