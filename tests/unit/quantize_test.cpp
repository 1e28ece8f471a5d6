#include <cmath>

#include "engine/composed/plan.hpp"
#include "engine/model_state.hpp"
#include "quant/samples.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"

namespace kjit::test {
namespace {

fs::path fixture() { return build_dir() / "fixtures/model-1"; }

std::vector<float> logits_of(const fs::path& folder) {
  Decoder decoder = Decoder::load_reference(folder);
  decoder.prefill(random_tokens(20));
  return decoder.logits();
}

struct Plain : TempDir {
  Plain() { write_random_model(*this, replaced(hybrid_config, "104", "160")); }
};

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("a model in version 1 of kjit's own format opens") {
  const models::Checkpoint checkpoint{fixture()};
  for (const models::Weight& weight : checkpoint.config().weights()) {
    if (!weight->packing) continue;
    const bool head = weight == checkpoint.config().head.weight;
    const std::vector<float> values = checkpoint.read_floats(*weight);
    bool all = true;
    for (int i = 0; i < std::ssize(values); ++i) {
      const int column = i % 32;
      const int sparse = column == 0 ? 7 : (column + column / 4) % 4 < 2 ? column % 13 - 6 : 0;
      all =
          all && values[i] * 64 == static_cast<float>(head ? (column == 31 ? 53 : 2 * column - 10) : sparse);
    }
    CHECK_MESSAGE(all, weight->parts[0].name);
  }
  CHECK(checkpoint.config().head.weight->packing);

  const TempDir later;
  later.write("config.json",
              replaced(read_text(fixture() / "config.json"), R"("version": 1)", R"("version": 2)"));
  CHECK_ERROR(InvalidArgument, "format version 2, and this kjit reads up to 1",
              models::ModelConfig::load(later.path()));
}

TEST_CASE("fewer bits take a model further from itself") {
  const Plain plain;
  const TempDir folders;
  const std::vector<float> exact = logits_of(plain.path());
  double last = 0;
  for (const std::string format : {"int8", "int6", "int4", "int4-2:4"}) {
    const quant::QuantizeSummary summary =
        quant::quantize(plain.path(), folders / format, {format, {}, "int8"});
    const double error = mean_difference(logits_of(folders / format), exact);
    CHECK(error > last);
    CHECK(error < 40 * summary.layer_errors.at(3));
    last = error;
  }
}

TEST_CASE(
    "parts that differ in format get a product each, and a norm rounds for FP8 where that is multiplied") {
  const Plain plain;
  const TempDir folders;
  quant::quantize(plain.path(), folders / "fp8", {"fp8"});
  const models::Checkpoint checkpoint{folders / "fp8"};
  const auto projections = checkpoint.config().ops_of<models::Projection>();
  REQUIRE(projections[0]->slabs.size() == 2);
  CHECK(!projections[0]->slabs[1]->packing);
  CHECK(projections[2]->slabs[0]->packing->format.gated);
  for (const Arch arch : {Arch::sm_86, Arch::sm_89}) {
    const models::ComposedPlan plan{checkpoint.config(), arch, DType::bf16, 10};
    const auto rounds = [](const std::string& spec) {
      return spec.find("rms_norm") != std::string::npos && spec.find(R"("fp8":true)") != std::string::npos;
    };
    CHECK(std::ranges::any_of(plan.specs(), rounds) == (arch == Arch::sm_89));
    CHECK(plan.unrounded.empty() == (arch == Arch::sm_89));
  }
}

TEST_CASE("calibration's batches hold every token once, and the last sixteenth is held out") {
  Random random{2};
  std::vector<std::vector<int>> sequences(300);
  for (auto& sequence : sequences) sequence.assign(random.between(1, random.one_of({9, 4096})), 1);
  const quant::Samples samples{parse_config(hybrid_config), sequences};
  std::int64_t next = 0;
  for (const quant::Samples::Batch& batch : samples.all) {
    CHECK(batch.first == next);
    CHECK(batch.tokens <= quant::Samples::batch_tokens);
    CHECK(batch.sequences.size() <= quant::Samples::batch_sequences);
    for (const auto& sequence : batch.sequences) next += std::ssize(sequence);
  }
  CHECK(next == samples.tokens);
  CHECK(samples.held_out[0].first == next - std::min<std::int64_t>(next / 16, 16384));
}

TEST_SUITE_END();

}  // namespace kjit::test
