#include "support/drafts.hpp"

#include <deque>

#include "generate/speculative/budget.hpp"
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

/// A model of 8 billion weights, and a drafter whose pass costs a fifth of its step.
struct Budgeted {
  struct Costly final : models::Drafter {
    double microseconds(const Work& work) const override {
      return work.drafts > 0 ? 1000 + 5 * work.drafts : 0;
    }
  };

  void join(int clients) {
    tasks.clear();
    for (int i = 0; i < clients; ++i) tasks.emplace_back(Request{.prompt = {1}}, config);
    budget.forget();
  }

  std::vector<models::DraftBudget::Claim> shares() {
    std::vector<models::DraftBudget::Claim> claims;
    claims.reserve(tasks.size());
    for (const models::Task& task : tasks) claims.push_back({&task, 7});
    budget.count_tokens(claims.size());
    budget.share(claims, {static_cast<int>(tasks.size()), 0}, 512);
    return claims;
  }

  /// Against plain decoding, if so many drafts of each step are right.
  double speed_over(int steps, int right) {
    const models::PassCost cost{config, DType::bf16};
    const auto clients = static_cast<int>(tasks.size());
    double tokens = 0;
    double time = 0;
    for (int step = 0; step < steps; ++step) {
      const auto claims = shares();
      int drafts = 0;
      for (int i = 0; i < clients; ++i) {
        const int accepted = std::min(claims[i].count, right);
        if (claims[i].count > 0) budget.learn(tasks[i], claims[i].count, accepted);
        tasks[i].acceptance.count_token();
        drafts += claims[i].count;
        tokens += 1 + accepted;
      }
      time += cost.microseconds(clients + drafts) + drafter.microseconds({.drafts = drafts});
    }
    return tokens / time / (clients / cost.microseconds(clients));
  }

  const models::ModelConfig config = parse_config(qwen3_8b_config);
  const Costly drafter{};
  models::DraftBudget budget{config, {config, {}}, drafter, false};
  std::deque<models::Task> tasks;
};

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
  CHECK_FALSE(drafter->is_hopeful(task));
  task.take(3);
  REQUIRE(drafter->is_hopeful(task));
  CHECK(proposal(10) == std::vector{4, 5, 6, 7, 9, 1, 2, 3, 4, 5});

  // It guesses past what is under way: a token, and the drafts before that as far as they are likely.
  task.row = 0;
  CHECK(proposal(2) == std::vector{5, 6});
  task.drafts = {4, 5, 8};
  CHECK(proposal(2) == std::vector{7, 9});
}

TEST_CASE_FIXTURE(Budgeted, "drafts that always fail cost little, and good ones are soon taken up again") {
  for (const int clients : {1, 32, 512}) {
    INFO(clients, " clients");
    join(clients);
    CHECK(speed_over(2000, 0) > 0.97);
    if (clients < 512) CHECK(speed_over(500, 7) > 3);
  }
}

TEST_CASE_FIXTURE(Budgeted, "drafts go to the requests that accept them, and stop under a full load") {
  join(64);
  for (int step = 0; step < 20; ++step) {
    for (int i = 0; i < 64; ++i) budget.learn(tasks[i], 7, i < 8 ? 7 : 0);
  }
  const auto claims = shares();
  CHECK((claims[0].count == 7 && claims[8].count == 0));

  join(1024);
  CHECK(std::ranges::all_of(shares(), [](const auto& claim) { return claim.count == 0; }));
}

TEST_CASE_FIXTURE(Budgeted, "a drafter's confidence decides which of its drafts are checked") {
  join(64);
  const std::vector<float> sure{0.99F, 0.99F, 0.01F, 0.99F};
  std::vector<models::DraftBudget::Claim> claims;
  claims.reserve(tasks.size());
  for (const models::Task& task : tasks) claims.push_back({&task, 4, sure});
  budget.share(claims, {64, 0}, 512);
  CHECK(std::ranges::all_of(claims, [](const auto& claim) { return claim.count == 2; }));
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
        model,
        {.draft_model = load_reference(replaced(replaced(config, "301", vocabulary), "4096", "50")),
         .always_draft = true}};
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
