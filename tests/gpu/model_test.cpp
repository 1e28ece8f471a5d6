#include <thread>

#include "core/json.hpp"
#include "eval/scorer.hpp"
#include "support/gpu.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"

namespace kjit::test {
namespace {

struct Models : GpuModels {
  void check_stories(const std::string& config, const CacheOptions& options, unsigned seed) const {
    INFO(config, " seed ", seed);
    const Model model = load(config);
    const std::vector<Story> stories = play(model, options, seed, 120);
    const std::vector<float> exact = told_alone(Model::load_reference(folder.path()), stories, options.dtype);
    const std::vector<float> alone = told_alone(model, stories, options.dtype);
    MESSAGE("mean error in batches: ", mean_difference(told(stories), exact),
            "; alone: ", mean_difference(alone, exact));
    CHECK(mean_difference(alone, exact) < 0.05);  // the logits' spread is 2
    CHECK(mean_difference(told(stories), exact) <= 1.25 * mean_difference(alone, exact));
    CHECK(largest_difference(told(stories), exact) <= 2 * largest_difference(alone, exact));
  }
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE("a sequence is as near the reference in a busy cache as alone") {
  check_together<Models>(std::array{0U, 1U, 2U}, [](Models& own, unsigned i) {
    const std::string config = cache_configs().at(i);
    own.check_stories(config, {11, 1200, 4000, DType::bf16, 200, DecoderEngine::composed}, 3 * i + 1);
    own.check_stories(config, {11, 1200, 4000, DType::bf16, 200, DecoderEngine::megakernel}, 3 * i + 2);
    own.check_stories(config, {3, 600, {}, DType::e4m3}, 3 * i + 3);
  });
}

TEST_CASE_FIXTURE(Models, "a busy cache's sm_80 code is as near") {
  use_sm_80();
  check_stories(cache_configs()[1], {6, 700, 2000, DType::bf16, 100}, 9);
}

TEST_CASE_FIXTURE(Models, "threads share a model, and a cache gives the same bits each time") {
  const Model model = load(cache_configs()[0]);
  const auto run = [&] { return told(play(model, {.sequences = 5}, 4, 60)); };
  std::array<std::vector<float>, 2> results;
  {
    const std::jthread other{[&] { results[0] = run(); }};
    results[1] = run();
  }
  CHECK((results[0] == results[1]));
  CHECK((results[0] == run()));
}

TEST_CASE_FIXTURE(Models, "scores on the GPU are those of its logits") {
  const std::array both{load(cache_configs()[1]), load(cache_configs()[2])};
  const std::vector<int> text = random_tokens(1500);
  std::vector<std::vector<float>> logits;
  for (const Model& model : both) {
    Cache cache{model, {.sequences = 1, .max_context = 1500, .chunk = 1024}};
    model.forward(cache, std::array{Feed{cache.add(), std::span{text}.first(1499), 1499}});
    logits.push_back(cache.logits());
  }
  models::Scores sums;
  for (std::size_t i = 0; i < 1499; ++i) {
    const auto own = std::span{logits[0]}.subspan(i * 301, 301);
    const auto other = std::span{logits[1]}.subspan(i * 301, 301);
    const auto log_total = [](std::span<const float> row) {
      double total = 0;
      for (const double logit : row) total += std::exp(logit);
      return std::log(total);
    };
    const std::array totals{log_total(own), log_total(other)};
    sums.perplexity += totals[0] - own[text[i + 1]];
    for (int token = 0; token < 301; ++token)
      sums.divergence +=
          std::exp(other[token] - totals[1]) * (other[token] - totals[1] - own[token] + totals[0]);
    sums.same_top +=
        std::ranges::max_element(own) - own.begin() == std::ranges::max_element(other) - other.begin() ? 1
                                                                                                       : 0;
  }
  models::Scorer scorer{both[0], both[1], 1500, {}};
  scorer.add(text);
  const models::Scores scores = scorer.finish();
  CHECK(scores.perplexity == doctest::Approx(std::exp(sums.perplexity / 1499)));
  CHECK(scores.divergence == doctest::Approx(sums.divergence / 1499));
  CHECK(scores.same_top == doctest::Approx(sums.same_top / 1499));

  plant_nan(folder, "norm.weight");
  models::Scorer broken{Model::load(compiler, folder.path()), {}, 100, {}};
  CHECK_ERROR(Error, "not finite", broken.add(text));
}

TEST_CASE_FIXTURE(Models, "kjit bench times a shape from its config") {
  folder.write("config.json", hybrid_config);
  for (const int batch : {1, 9}) {
    const ProcessResult result =
        run_kjit({"bench", "--model", folder.path(), "--random-weights", "--batch", std::to_string(batch),
                  "--prompt=20", "--generate=5", "--engine=composed", "--score", "--json"});
    REQUIRE_MESSAGE(result.status == 0, result.errors);
    for (const std::string part : {"prefill", "decode", "score"})
      CHECK(Json::parse(result.output).at(part + "_tokens_per_second").number() > 10);
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
