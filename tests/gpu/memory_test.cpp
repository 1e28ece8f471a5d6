// These fill the GPU, so nothing else may use it meanwhile.

#include "support/gpu.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"
#include "support/traffic.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(GpuModels, "a scheduler goes on when the rest of the GPU's memory is taken") {
  Scheduler scheduler{load(serving_configs()[0]), {.sequences = 100, .max_context = 4000, .tokens = 400'000}};
  std::vector<Request> requests = random_requests(200, 300, 5);
  for (Request& request : std::span{requests}.first(90)) {  // their histories take several turns
    request.prompt = random_tokens(3500);
    request.repetition_penalty = 1.5;
  }
  std::vector<Buffer<std::byte>> ballast;
  for (std::int64_t bytes = std::int64_t{1} << 36; bytes >= 1024;) {
    try {
      ballast.push_back(context.pool().allocate<std::byte>(stream, {bytes}));
    } catch (const OutOfMemory&) {
      bytes /= 2;
    }
  }
  for (const ReplyPart& reply : answer_shuffled(scheduler, requests, 0)) CHECK(!reply.tokens.empty());
  ballast.clear();
  stream.synchronize();
  context.pool().trim();
}

TEST_CASE_FIXTURE(GpuModels, "what does not fit is named, and takes no memory") {
  const Model model = load(cache_configs()[0]);
  context.synchronize();
  const std::size_t before = context.pool().used_bytes();
  CHECK_ERROR(OutOfMemory, "no room for a cache of 1073741824 tokens in 65536 sequences",
              Cache{load(hybrid_config), {.sequences = 65536, .tokens = 1 << 30}});
  CHECK(context.pool().used_bytes() == before);
  folder.write("config.json",
               replaced(qwen3_8b_config, R"("num_hidden_layers": 36)", R"("num_hidden_layers": 1000)"));
  CHECK_CONTAINS(run_kjit({"bench", "--model", folder.path(), "--random-weights"}).errors,
                 "no room for the model's weights");
}

TEST_CASE_FIXTURE(GpuModels, "a decoder's memory goes back to the device, also when it does not fit") {
  write_random_model(folder, replaced(hybrid_config, "4096", "1073741824"));
  const auto load_decoder = [&](int max_context) {
    Decoder::load(compiler, folder.path(), {.max_context = max_context, .engine = DecoderEngine::composed});
  };
  context.synchronize();
  context.pool().trim();
  const std::size_t before = context.pool().reserved_bytes();
  load_decoder(1 << 20);
  CHECK(context.pool().reserved_bytes() <= before);
  const auto too_long = static_cast<int>(std::min<std::size_t>(context.device().memory_bytes / 500, 1 << 30));
  CHECK_THROWS_AS(load_decoder(too_long), OutOfMemory);
  CHECK(context.pool().reserved_bytes() <= before);
}

TEST_SUITE_END();

}  // namespace kjit::test
