#include "support/drafts.hpp"

#include "generate/speculative/backoff.hpp"
#include "generate/speculative/drafter.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"
#include "support/traffic.hpp"

namespace kjit::test {
namespace {

Model load_reference(std::string_view config) {
  const TempDir folder;
  write_random_model(folder, config);
  return Model::load_reference(folder.path());
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("the context drafts what followed its last three tokens") {
  const auto drafter = models::context_drafter();
  models::Task task{{.prompt = {1, 2, 3, 4, 5, 6, 7, 9, 1, 2}}, parse_config(hybrid_config)};
  const auto proposal = [&](int most) {
    std::vector<int> ids;
    drafter->propose(task, most, ids);
    return ids;
  };
  CHECK_FALSE(drafter->is_due(task));
  task.take(3);
  REQUIRE(drafter->is_due(task));
  CHECK(proposal(10) == std::vector{4, 5, 6, 7, 9, 1, 2, 3, 4, 5});

  // It guesses past what is under way: a token, and the drafts before that as far as they are likely.
  task.row = 0;
  CHECK(proposal(2) == std::vector{5, 6});
  task.drafts = {4, 5, 8};
  CHECK(proposal(2) == std::vector{7, 9});
}

TEST_CASE("drafts that always fail cost little, and a run of good ones ends the pauses") {
  for (const double cost : {0.6, 1.5, 5.0}) {
    models::Backoff backoff;
    double wasted = 0;
    for (int token = 0; token < 1000; ++token, backoff.count_token()) {
      if (backoff.is_paused()) continue;
      backoff.learn(-cost);
      wasted += cost;
    }
    CHECK(wasted < 30);

    for (; backoff.is_paused();) backoff.count_token();
    for (const double saved : {4.0, 4.0, -cost}) backoff.learn(saved);
    CHECK_FALSE(backoff.is_paused());
  }
}

TEST_CASE("drafts change nothing on the reference") {
  check_drafts(load_reference, cache_configs()[0], 4);
  check_drafts(load_reference, cache_configs()[1], 15);
}

TEST_CASE("a decoder and a scheduler give the same tokens on the reference, with drafts and without") {
  for (const std::string& config : serving_configs()) check_one_loop(load_reference, config, 24);
}

TEST_CASE("drafts that cannot be had are refused") {
  const std::string config = cache_configs()[2];
  const Model model = load_reference(config);
  CHECK_ERROR(InvalidArgument, "drafts", Decoder{model, {.drafts = 16}});
  CHECK_ERROR(InvalidArgument, "with a draft model", Decoder{model, {.drafts = 0, .draft_model = model}});
  CHECK_ERROR(InvalidArgument, "vocabularies have 2000 and 301",
              Decoder{model, {.draft_model = load_reference(replaced(config, "301", "2000"))}});
}

TEST_CASE("a draft model may have a padded vocabulary and a short context") {
  const std::string config = cache_configs()[2];
  const Model model = load_reference(config);
  const GenerateOptions options{.max_tokens = 200, .temperature = 3, .end_tokens = std::vector<int>{}};
  const std::vector<int> expected = Decoder{model}.generate(random_tokens(5), options);
  for (const std::string_view vocabulary : {"150", "600"}) {
    Decoder decoder{
        model, {.draft_model = load_reference(replaced(replaced(config, "301", vocabulary), "4096", "50"))}};
    CHECK(decoder.generate(random_tokens(5), options) == expected);
    CHECK(decoder.draft_counts().checked > 0);
  }
}

TEST_CASE("kjit generate takes drafts") {
  const TempDir folder;
  write_random_model(folder);
  const auto generate = [&](const std::string& flag) {
    return run_kjit(
        {"generate", folder.path(), "--cpu", "--tokens=1,2", "--max-tokens=20", "--ignore-end", flag});
  };
  const ProcessResult drafted = generate("--draft-model=" + folder.path().native());
  CHECK(drafted.output == generate("--drafts=0").output);
  CHECK_CONTAINS(drafted.errors, "drafts were accepted");
  CHECK_CONTAINS(generate("--drafts=16").errors, "--drafts");
}

TEST_SUITE_END();

}  // namespace kjit::test
