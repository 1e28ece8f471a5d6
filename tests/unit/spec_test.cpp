#include "registry/any_spec.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

Json plan(std::string_view text) { return registry::parse_specs(text).at(0).plan(Arch::sm_90a); }

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("a bad spec's error names the cause") {
  const std::vector<std::pair<const char*, const char*>> cases{
      {R"({"hidden": 8})", "op is missing"},
      {R"({"op": "norm"})", "the ops are rms_norm"},
      {R"({"op": "rms_norm", "hiden": 8})", "rms_norm: unknown field \"hiden\""},
      {R"({"op": "rms_norm"})", "hidden must be 1 to 32768, got 0"},
      {R"({"op": "rms_norm", "hidden": "8"})", "hidden: expected an integer, got the string"},
      {R"({"op": "rms_norm", "hidden": 8.5})", "hidden: expected an integer, got 8.5"},
      {R"({"op": "rms_norm", "hidden": 1e10})", "32 bits"},
      {R"({"op": "rms_norm", "hidden": 8, "Hidden": 9})", "twice"},
      {R"({"op": "rms_norm", "hidden": 8, "dtype": "f64"})", "dtype: expected one of bf16, f16, f32"},
      {R"({"op": "rms_norm", "hidden": 8, "epsilon": -1})", "epsilon"},
      {R"({"op": "rms_norm", "hidden": 8, "tuning": {"warp": 1}})", "tuning: unknown field"},
      {R"({"op": "rms_norm", "hidden": 8, "tuning": {"warps": 64}})",
       "tuning.warps must be a power of two from 1 to 32"},
      {R"({"op": "rms_norm", "hidden": 8192, "tuning": {"threads_per_row": 32}})", "at most 128 bytes"},
      {R"({"op": "rope", "heads": 1, "head_dim": 8, "rotary_dim": 5})",
       "rope: rotary_dim must be even, got 5"},
      {R"({"op": "rope", "heads": 1, "head_dim": 8, "rotary_dim": 10})", "rotary_dim must be 2 to 8"},
      {R"({"op": "rope", "heads": 1, "head_dim": 8, "pairing_dim": 6})", "pairing_dim must be 8 to 8"},
      {R"({"op": "rope", "heads": 1, "head_dim": 8, "theta": 0})", "theta"},
      {R"({"op": "rope", "heads": 1, "head_dim": 8, "frequencies": [1]})", "4 values, got 1"},
      {R"({"op": "rope", "heads": 1, "head_dim": 512, "tuning": {"heads_per_thread": 8}})", "must be 1 to 4"},
      {R"([{"op": "rms_norm", "hidden": 8}, 7])", "spec 2: expected an object"}};
  for (const auto& bad : cases) CHECK_ERROR(InvalidArgument, bad.second, plan(bad.first));
}

TEST_CASE("a spec means the same however it is typed") {
  CHECK(plan("\xEF\xBB\xBF{\"OP\": \"RoPE\",\r\n\"Heads\": 2.0, \"head_dim\": 1e2, \"dtype\": \"Float16\", "
             "\"scale\": null}") ==
        plan(R"({"op": "rope", "heads": 2, "head_dim": 100, "dtype": "f16", "theta": 10000})"));
}

TEST_CASE("a planned spec plans to itself") {
  for (const registry::OpType* type : registry::op_types()) {
    for (const auto& sample : type->samples()) {
      const Json planned = type->plan(sample.spec, Arch::sm_90a);
      CHECK(plan(planned.dump()) == planned);
    }
  }
}

TEST_CASE("Llama-3 scaling keeps fast pairs and divides slow ones") {
  const auto frequencies = llama3_frequencies(128, 500000);
  REQUIRE(frequencies.size() == 64);
  CHECK(frequencies[28] / std::pow(500000, -56.0 / 128) == doctest::Approx(1));
  CHECK(frequencies[35] / std::pow(500000, -70.0 / 128) == doctest::Approx(1.0 / 8));
  CHECK(frequencies[31] * 1e4 == doctest::Approx(8.567515));  // from transformers
  CHECK_ERROR(InvalidArgument, "factor", llama3_frequencies(128, 500000, {.factor = 0}));
}

TEST_CASE("YaRN ramps between its two betas") {
  const YarnScaling scaling{.factor = 4, .original_max_position_embeddings = 32768};
  const auto frequencies = yarn_frequencies(128, 1e6, scaling);
  CHECK(frequencies[23] / std::pow(1e6, -46.0 / 128) == doctest::Approx(1));
  CHECK(frequencies[40] / std::pow(1e6, -80.0 / 128) == doctest::Approx(0.25));
  CHECK(frequencies[31] * 1e4 == doctest::Approx(8.029598));  // from transformers
  CHECK(yarn_scale(scaling) == doctest::Approx(1.138629));
  CHECK_ERROR(InvalidArgument, "original_max_position_embeddings", yarn_frequencies(128, 1e6, {.factor = 4}));
}

TEST_SUITE_END();

}  // namespace kjit::test
