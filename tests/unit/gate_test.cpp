#include "eval/gate.hpp"
#include "support/random_model.hpp"

namespace kjit::test {
namespace {

using models::Corpus;
using models::GateMode;

struct Gate {
  Gate() { write_random_model(folder); }

  std::string failure(GateMode mode) const {
    Decoder decoder = Decoder::load_reference(folder.path());
    return models::check(decoder, corpus, mode).failure;
  }

  ProcessResult check(const fs::path& file, std::vector<std::string> more = {}) const {
    more.insert(more.begin(), {"corpus", "check", folder.path(), file, "--cpu"});
    return run_kjit(more);
  }

  TempDir folder;
  fs::path fixture = build_dir() / "fixtures/corpus-1.json";
  Corpus corpus = Corpus::load(fixture);
};

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("there are fifty prompts") { CHECK(models::fixed_prompts().size() == 50); }

TEST_CASE_FIXTURE(Gate,
                  "a corpus of version 1 holds the reference in both modes, and is written the same today") {
  CHECK(check(fixture).status == 0);
  CHECK(check(fixture, {"--changed-kernel", "--bound", "1e-3"}).status == 0);
  corpus.save(folder / "again.json");
  CHECK(Json::parse(read_text(folder / "again.json")) == Json::parse(read_text(fixture)));
}

TEST_CASE_FIXTURE(Gate, "recording gives the stored tokens and a bound") {
  Corpus fresh{.most_generated = 4, .items = {{0, "", corpus.items[1].prompt_tokens}}};
  Decoder decoder = Decoder::load_reference(folder.path());
  models::record(decoder, fresh, true);
  CHECK(fresh.items[0].generated == corpus.items[1].generated);
  CHECK(fresh.bound > 0);
}

TEST_CASE("a measured bound has a floor and a ceiling") {
  CHECK(models::bound_for(16, 0) == 0.25);
  CHECK(models::bound_for(16, 0.5) == 1);
  CHECK(models::bound_for(16, 1.5) == 2);
  CHECK_ERROR(Error, "a kernel is broken", models::bound_for(16, 2.5));
}

TEST_CASE_FIXTURE(Gate, "a NaN passes neither recording nor a check") {
  plant_nan(folder, "norm.weight");
  CHECK_CONTAINS(failure(GateMode::changed_kernel), "not finite");
  Decoder decoder = Decoder::load_reference(folder.path());
  Corpus fresh{.items = {{0, "", {1}}}};
  CHECK_ERROR(Error, "not finite", models::record(decoder, fresh, true));
}

TEST_CASE_FIXTURE(Gate, "the changed-kernel mode bounds logits, and lets only a close call differ") {
  models::CorpusItem& item = corpus.items.at(1);
  models::TopLogits& last = item.steps.at(3);
  const float gap = last.logits[0] - last.logits[1];
  item.generated[3] = last.tokens[1];
  CHECK_CONTAINS(failure(GateMode::exact), "prompt 1, step 3: the top token is");
  corpus.bound = 0.45 * gap;
  CHECK_CONTAINS(failure(GateMode::changed_kernel), "prompt 1, step 3: the top token is");
  corpus.bound = 0.55 * gap;
  CHECK(failure(GateMode::changed_kernel).empty());
  item.steps[1].logits[5] += 0.6F * gap;
  CHECK_CONTAINS(failure(GateMode::changed_kernel), "prompt 1, step 1: the logit of token");
}

TEST_CASE_FIXTURE(Gate, "a file with the basic fields and unknown ones serves the exact mode") {
  const auto file_with = [&](int token) {
    return folder.write(
        "basic.json",
        fmt::format(
            R"({{"git_sha": "abc", "gpu": "any", "n_prompts": 1, "n_gen": 32, "version": "x", "items": [
        {{"id": "first", "prompt": "A", "prompt_token_ids": [65], "generated_token_ids": [{}, {}], "top_logits": 3}}]}})",
            corpus.items[0].generated[0], token));
  };
  const int right = corpus.items[0].generated[1];
  CHECK(check(file_with(right)).status == 0);
  CHECK_CONTAINS(check(file_with(right), {"--changed-kernel"}).errors, "holds no logits");
  const ProcessResult wrong = check(file_with(right ^ 1));
  CHECK(wrong.status == 1);
  CHECK_CONTAINS(wrong.output, "prompt \"first\", step 1");
  CHECK(check(file_with(301)).status == 2);
  CHECK_CONTAINS(check(folder.write("new.json", R"({"format": "kjit-corpus", "version": 2})")).errors,
                 "update kjit");
}

TEST_SUITE_END();

}  // namespace kjit::test
