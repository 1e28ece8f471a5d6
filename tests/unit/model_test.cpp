#include "eval/scorer.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"

namespace kjit::test {
namespace {

enum Kind { recurrent, partly_windowed, windowed };

Model reference_of(std::string_view config) {
  const TempDir folder;
  write_random_model(folder, config);
  return Model::load_reference(folder.path());
}

std::vector<float> feed(const Model& model, Cache& cache, SequenceId sequence, std::span<const int> tokens,
                        int logits = 1) {
  model.forward(cache, std::array{Feed{sequence, tokens, logits}});
  return cache.logits();
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("a sequence's logits do not depend on what else happens in its cache") {
  unsigned seed = 0;
  for (const std::string& config : cache_configs()) {
    const Model model = reference_of(config);
    for (const CacheOptions& options :
         {CacheOptions{4, 500, 900, DType::bf16, 70}, {3, 600, {}, DType::e4m3}}) {
      const std::vector<Story> stories = play(model, options, ++seed, 50);
      CHECK(told(stories).size() > 30 * 301);
      CHECK((told(stories) == told_alone(model, stories, options.dtype)));
    }
  }
}

TEST_CASE("a batch that is refused names the cause and changes nothing") {
  const Model model = reference_of(cache_configs()[recurrent]);
  Cache cache{model, {.sequences = 2, .max_context = 300, .tokens = 384}};
  const SequenceId a = cache.add();
  const std::vector<int> tokens = random_tokens(130);
  const std::vector<float> before = feed(model, cache, a, tokens);
  const SequenceId b = cache.fork(a);
  CHECK(cache.free_tokens() == 128);
  const auto run = [&](std::vector<Feed> batch) { model.forward(cache, batch); };
  const auto one = std::span{tokens}.first(1);

  CHECK_ERROR(InvalidArgument, "it has all of its 2 sequences", cache.add());
  CHECK_ERROR(InvalidArgument, "needs 2 more pages of 128 tokens, and 1 of 3 are free",
              run({{a, one}, {b, tokens}}));
  CHECK_ERROR(InvalidArgument, "holds 130 tokens and has no room for 171",
              feed(model, cache, a, random_tokens(171)));
  CHECK_ERROR(InvalidArgument, "in the batch twice", run({{a, one}, {a, one}}));
  CHECK_ERROR(InvalidArgument, "logits", run({{a, one, 2}}));
  CHECK_ERROR(InvalidArgument, "a recurrent state can only be emptied", cache.truncate(a, 5));
  CHECK_ERROR(InvalidArgument, "length", cache.truncate(a, 131));
  cache.remove(b);
  cache.add();
  CHECK_ERROR(InvalidArgument, "is stale", run({{a, one}, {b, one}}));
  CHECK_ERROR(InvalidArgument, "is stale", Cache{model}.length(a));
  CHECK_ERROR(InvalidArgument, "another model",
              feed(reference_of(cache_configs()[recurrent]), cache, a, one));
  CHECK(cache.length(a) == 130);
  CHECK(cache.logits() == before);
  CHECK_ERROR(InvalidArgument, "dtype", Cache{model, {.dtype = DType::f32}});
}

TEST_CASE("layers with a window keep only that, and a page to cut back into") {
  const Model model = reference_of(cache_configs()[windowed]);
  Cache cache{model, {.sequences = 1, .tokens = 512, .chunk = 100}};
  const SequenceId sequence = cache.add();
  const std::vector<int> tokens = random_tokens(100);
  std::vector<float> last;
  for (int i = 0; i < 15; ++i) last = feed(model, cache, sequence, tokens);
  CHECK_ERROR(InvalidArgument, "its window of 130 allows no fewer than 1281", cache.truncate(sequence, 1280));
  cache.truncate(sequence, 1400);
  CHECK(feed(model, cache, sequence, tokens) == last);

  const models::ModelConfig gemma = parse_config(gemma3_27b_config);
  const models::CacheLayout layout{gemma, {.sequences = 2, .max_context = 131072}};
  CHECK(layout.groups.at(0).pages == 2 * 11 + 16);
  CHECK(layout.groups.at(1).pages == 2 * 1024);
}

TEST_CASE("longrope gives a sequence the logits of its whole length, however it got there") {
  const Model model = reference_of(small_configs().at(6));
  Cache cache{model};
  const std::vector<int> tokens = random_tokens(75);
  const auto first = [&](std::size_t count) { return std::span{tokens}.first(count); };
  const SequenceId grown = cache.add();
  const std::vector<float> near = feed(model, cache, grown, first(70));
  const SequenceId other = cache.add();
  model.forward(cache, std::array{Feed{grown, std::span{tokens}.subspan(70)}, Feed{other, first(70)}});
  std::vector<float> expected = cache.logits();
  CHECK(std::vector(expected.begin() + 301, expected.end()) == near);
  expected.resize(301);
  CHECK(feed(model, cache, cache.add(), tokens) == expected);
  cache.truncate(grown, 69);
  CHECK(feed(model, cache, grown, first(70).last(1)) == near);
}

TEST_CASE("decoders share a model, which lives as long as they do") {
  std::optional<Model> model = reference_of(hybrid_config);
  Decoder first{*model};
  Decoder second{*model, {.chunk = 2}};
  model.reset();
  CHECK(first.generate(random_tokens(5), {.max_tokens = 4}) ==
        second.generate(random_tokens(5), {.max_tokens = 4}));
}

TEST_CASE("loading tells of its progress") {
  const TempDir folder;
  write_random_model(folder);
  std::vector<double> shares;
  Model::load_reference(folder.path(), [&](std::size_t done, std::size_t total) {
    shares.push_back(static_cast<double>(done) / static_cast<double>(total));
  });
  CHECK(shares.size() > 10);
  CHECK(std::ranges::is_sorted(shares));
  CHECK(shares.back() == 1);
}

TEST_CASE("a text's score is that of its windows, and leaves out their start") {
  const Model model = reference_of(cache_configs()[partly_windowed]);
  const std::vector<int> text = random_tokens(200);
  double loss = 0;
  for (const auto part : {std::span{text}.first(148), std::span{text}.subspan(148)}) {
    Decoder decoder{model};
    decoder.prefill(std::array{4, 5});
    for (const int token : part) {
      double total = 0;
      for (const float logit : decoder.logits()) total += std::exp(logit);
      loss += std::log(total) - decoder.logits()[token];
      decoder.step(token);
    }
  }
  models::Scorer scorer{model, model, 150, {4, 5}};
  scorer.add(std::span{text}.first(7));
  scorer.add(std::span{text}.subspan(7));
  const models::Scores scores = scorer.finish();
  CHECK(scores.tokens == 200);
  CHECK(scores.perplexity == doctest::Approx(std::exp(loss / 200)));
  CHECK(scores.divergence == 0);
  CHECK(scores.same_top == 1);
  CHECK_ERROR(InvalidArgument, "no token to predict", scorer.finish());
}

TEST_CASE("kjit bench refuses a workload before it looks for a GPU") {
  const TempDir folder;
  folder.write("config.json", hybrid_config);
  for (const auto& [flag, cause] : {std::pair{"--batch=0", "--batch"},
                                    {"--prompt=4e3", "4129 tokens are needed"},
                                    {"--cache-dtype=f32", "bf16 or e4m3"},
                                    {"--engine=megakernel", "takes a batch of up to 16"},
                                    {"--drafts=16", "--drafts"}}) {
    std::vector<std::string> command{"bench", "--model", folder.path(), "--random-weights", flag};
    if (!command.back().starts_with("--batch")) command.emplace_back("--batch=17");
    const ProcessResult result = run_kjit(command);
    CHECK(result.status == 2);
    CHECK_CONTAINS(result.errors, cause);
  }
  CHECK_CONTAINS(run_kjit({"bench", "--model", folder.path()}).errors, "model.safetensors");
}

TEST_SUITE_END();

}  // namespace kjit::test
