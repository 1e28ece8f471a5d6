#include "core/json.hpp"
#include "support/gpu.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"

namespace kjit::test {
namespace {

struct Quantized : Gpu {
  Quantized() { write_random_model(plain, replaced(hybrid_config, "104", "160")); }

  fs::path write(const quant::QuantizeOptions& options) const {
    fs::remove_all(folders / "out");
    quant::quantize(plain.path(), folders / "out", options);
    return folders / "out";
  }

  double error_of(const quant::QuantizeOptions& options) const {
    const fs::path folder = write(options);
    const std::vector<Story> stories =
        play(Model::load(compiler, folder), {5, 300, {}, DType::bf16, 100}, 1, 40);
    const std::vector<float> exact = told_alone(Model::load_reference(folder), stories, DType::bf16);
    const double error = mean_difference(told(stories), exact);
    MESSAGE(options.format, ": mean error ", error);
    return error;
  }

  TempDir plain;
  TempDir folders;
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Quantized, "a busy cache of quantised weights is as near the reference as one of bf16") {
  const std::vector<Story> stories =
      play(Model::load(compiler, plain.path()), {5, 300, {}, DType::bf16, 100}, 1, 40);
  const double usual =
      mean_difference(told(stories), told_alone(Model::load_reference(plain.path()), stories, DType::bf16));
  CHECK(error_of({"int4", {}, "int8"}) < 2 * usual);
  CHECK(error_of({"int6-2:4", 0}) < 2 * usual);
  use_sm_80();
  CHECK(error_of({"int4"}) < 2 * usual);
}

TEST_CASE_FIXTURE(Quantized, "so is one of quantised experts and latent attention") {
  for (const std::string& config : latent_configs()) {
    write_random_model(plain, config);
    const std::vector<Story> stories =
        play(Model::load(compiler, plain.path()), {5, 300, {}, DType::bf16, 100}, 1, 40);
    const double usual =
        mean_difference(told(stories), told_alone(Model::load_reference(plain.path()), stories, DType::bf16));
    CHECK(usual < 0.03);
    CHECK(error_of({"int4"}) < 2 * usual);
    use_sm_80();
  }
}

TEST_CASE_FIXTURE(Quantized, "a quantised model takes little more than its files, and runs from its bundle") {
  const fs::path folder = write({"int4"});
  const std::size_t before = context.pool().used_bytes();
  const Model model = Model::load(compiler, folder);
  CHECK(context.pool().used_bytes() - before <
        1.25 * static_cast<double>(fs::file_size(folder / "model.safetensors")));

  REQUIRE(run_kjit({"bundle", "--model", folder, "--out", folders / "bundle"}).status == 0);
  const Compiler server{
      context,
      {.cache_dir = folders / "empty", .bundles = std::vector{folders / "bundle"}, .no_compile = true}};
  Decoder bundled = Decoder::load(server, folder);
  CHECK(bundled.engine() == DecoderEngine::megakernel);
  CHECK(bundled.generate(random_tokens(9), {.max_tokens = 5}) ==
        Decoder{model}.generate(random_tokens(9), {.max_tokens = 5}));
}

TEST_CASE_FIXTURE(Quantized, "kjit bench times a format from a config") {
  const fs::path folder = write({"fp8"});
  fs::remove(folder / "model.safetensors");
  for (const std::string flag : {"--format=int6-2:4", "--batch=3"}) {
    const ProcessResult result =
        run_kjit({"bench", "--model", folder, "--random-weights", flag, "--generate=5", "--json"});
    REQUIRE_MESSAGE(result.status == 0, result.errors);
    CHECK(Json::parse(result.output).at("weight_bytes").number() <
          0.8 * static_cast<double>(fs::file_size(plain / "model.safetensors")));
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
