#include <sstream>
#include <thread>

#include "support/random_model.hpp"
#include "support/thread_ranks.hpp"

namespace kjit::test {
namespace {

using Errors = std::vector<std::string>;

std::int64_t bytes_read() {
  std::string label;
  std::int64_t count = 0;
  std::istringstream{read_text("/proc/self/io")} >> label >> count;
  return count;
}

struct Split {
  explicit Split(std::size_t config = 0) { write_random_model(folder, divisible_configs()[config]); }

  Model load(const Ranks& ranks) const { return Model::load_reference(folder.path(), ranks); }

  void check_all_refuse(int count, std::string_view cause,
                        const std::function<void(const Ranks&)>& body) const {
    for (const std::string& error : on_ranks(count, body)) CHECK_CONTAINS(error, cause);
  }

  TempDir folder;
};

void check_same_logits(const fs::path& folder, int count) {
  std::vector<std::vector<float>> logits(count);
  REQUIRE(on_ranks(count, [&](const Ranks& ranks) {
            logits[ranks.rank()] = some_logits(Model::load_reference(folder, ranks));
          }) == Errors(count));
  CHECK(largest_difference(logits[0], some_logits(Model::load_reference(folder))) < 1e-4);
  CHECK(logits.back() == logits[0]);
}

}  // namespace

TEST_SUITE_BEGIN("serving");

TEST_CASE("ranks give one rank's logits") {
  for (std::size_t i = 0; i < divisible_configs().size(); ++i)
    check_same_logits(Split{i}.folder.path(), i == 0 ? 1 : 4);
}

TEST_CASE_FIXTURE(Split, "each rank reads its share of the files, plain or quantised") {
  const TempDir out;
  quant::quantize(folder.path(), out / "sparse", {"int6-2:4", 32, "int4"});
  check_same_logits(out / "sparse", 4);
  for (const fs::path& model : {folder.path(), out / "sparse"}) {
    const std::int64_t before = bytes_read();
    on_ranks(2, [&](const Ranks& ranks) { Model::load_reference(model, ranks); });
    CHECK(bytes_read() - before < 1.2 * static_cast<double>(fs::file_size(model / "model.safetensors")));
  }
}

TEST_CASE_FIXTURE(Split, "sizes that do not divide are refused by name on every rank") {
  const auto unheard = [](std::size_t /*done*/, std::size_t /*total*/) { throw Error{"weights were read"}; };
  const auto load_from = [&](const fs::path& path) {
    return [&, path](const Ranks& ranks) { Model::load_reference(path, ranks, unheard); };
  };
  check_all_refuse(3, "3 ranks do not divide the 4 attention heads", load_from(folder.path()));
  const TempDir out;
  write_random_model(
      folder, replaced(divisible_configs()[0], "\"intermediate_size\": 128", "\"intermediate_size\": 384"));
  quant::quantize(folder.path(), out / "int4");
  check_all_refuse(2, "down_proj.weight\": a rank's share of its inputs would start at 192",
                   load_from(out / "int4"));
  CHECK_ERROR(InvalidArgument, "rank", Ranks(2, 2, [](auto&&... /*unused*/) {}));
}

TEST_CASE_FIXTURE(Split, "ranks that disagree are refused by name") {
  const Split other;
  const auto load_either = [&](const Ranks& ranks) { (ranks.rank() == 0 ? *this : other).load(ranks); };
  plant_nan(other.folder, "norm.weight", 64);
  check_all_refuse(2, "ranks 0 and 1 disagree on the model's tensors", load_either);
  other.folder.write("config.json", replaced(divisible_configs()[0], "4096", "2048"));
  check_all_refuse(2, "disagree on config.json", load_either);
  fs::remove(other.folder / "model.safetensors");
  const Errors errors = on_ranks(2, load_either);
  CHECK_CONTAINS(errors[0], "rank 1 cannot open the model");
  CHECK_CONTAINS(errors[1], "model.safetensors");

  check_all_refuse(2, "the cache's options",
                   [&](const Ranks& ranks) { Cache(load(ranks), {1 + ranks.rank()}); });
  check_all_refuse(2, "the batch", [&](const Ranks& ranks) { Decoder{load(ranks)}.step(ranks.rank()); });
  check_all_refuse(2, "each rank needs all of it",
                   [&](const Ranks& ranks) { Decoder(load(ranks), {.draft_model = load(ranks)}); });
}

TEST_CASE_FIXTURE(Split, "every rank draws with the first one's seed") {
  const auto draw = [](const Model& model, int seed) {
    return Decoder{model}.generate(random_tokens(5), {.max_tokens = 6, .temperature = 1, .seed = seed});
  };
  std::array<std::vector<int>, 2> tokens;
  on_ranks(2, [&](const Ranks& ranks) { tokens.at(ranks.rank()) = draw(load(ranks), 3 + ranks.rank()); });
  CHECK(tokens[0] == draw(Model::load_reference(folder.path()), 3));
  CHECK(tokens[1] == tokens[0]);
}

TEST_CASE("the first rank schedules, and the others follow") {
  const Split hybrid{1};
  const SchedulerOptions options{.sequences = 2, .max_context = 256, .tokens = 512};
  const auto answers = [&](const Model& model) {
    Scheduler scheduler{model, options};
    std::vector<Reply> replies;
    for (const int length : {130, 3, 132}) replies.push_back(scheduler.submit({random_tokens(length), 4}));
    std::vector<int> tokens;
    for (Reply& reply : replies) std::ranges::copy(reply.read_all().tokens, std::back_inserter(tokens));
    tokens.push_back(static_cast<int>(scheduler.counts().cached_tokens));
    return tokens;
  };
  std::vector<int> tokens;
  CHECK(on_ranks(2, [&](const Ranks& ranks) {
          if (ranks.rank() > 0) return Scheduler::follow(hybrid.load(ranks), options);
          tokens = answers(hybrid.load(ranks));
        }) == Errors(2));
  CHECK(tokens == answers(Model::load_reference(hybrid.folder.path())));
  CHECK(tokens.back() == 128);
}

TEST_CASE_FIXTURE(Split, "ranks copy pages as the first one does") {
  const SchedulerOptions options{
      .sequences = 2, .max_context = 256, .tokens = 384, .host_cache_bytes = 1 << 24};
  const auto answers = [&](const Model& model) {
    Scheduler scheduler{model, options};
    std::vector<int> tokens;
    for (const unsigned seed : {1, 2, 3, 1}) {
      Reply first = scheduler.submit(
          {.prompt = random_tokens(165, seed), .max_tokens = 40, .end_tokens = std::vector<int>{}});
      const ReplyPart second = scheduler.submit({random_tokens(165, seed), 3}).read_all();
      std::ranges::copy(second.tokens, std::back_inserter(tokens));
      std::ranges::copy(first.read_all().tokens, std::back_inserter(tokens));
    }
    CHECK(scheduler.counts().cached_tokens >= 5 * 128);  // of which one page was the host's
    return tokens;
  };
  std::vector<int> tokens;
  CHECK(on_ranks(2, [&](const Ranks& ranks) {
          if (ranks.rank() > 0) return Scheduler::follow(load(ranks), options);
          tokens = answers(load(ranks));
        }) == Errors(2));
  CHECK(tokens == answers(Model::load_reference(folder.path())));
}

TEST_CASE("ranks check drafts, in a scheduler and in a decoder") {
  const Split hybrid{1};
  const Model whole = Model::load_reference(hybrid.folder.path());
  const auto all_accepted = [](DraftCounts counts) {
    return counts.checked > 0 && counts.accepted == counts.checked;
  };
  const std::vector<int> prompt = random_tokens(5);
  const GenerateOptions how{.max_tokens = 20, .end_tokens = std::vector<int>{}};
  const std::vector<int> expected = Decoder{whole}.generate(prompt, how);
  const SchedulerOptions options{.sequences = 2,
                                 .max_context = 128,
                                 .tokens = 256,
                                 .drafts = 3,
                                 .draft_model = whole,
                                 .always_draft = true};
  CHECK(on_ranks(2, [&](const Ranks& ranks) {
          const Model model = hybrid.load(ranks);
          Decoder decoder{model, {.max_context = 128, .draft_model = whole, .always_draft = true}};
          CHECK(decoder.generate(prompt, how) == expected);
          CHECK(all_accepted(decoder.draft_counts()));
          if (ranks.rank() > 0) return Scheduler::follow(model, options);
          Scheduler scheduler{model, options};
          CHECK(scheduler.submit({.prompt = prompt, .max_tokens = 20, .end_tokens = how.end_tokens})
                    .read_all()
                    .tokens == expected);
          CHECK(all_accepted(scheduler.draft_counts()));
        }) == Errors(2));
}

TEST_CASE_FIXTURE(Split, "an idle scheduler finds that a rank has died") {
  const Errors errors = on_ranks(2, [&](const Ranks& ranks) {
    const Model model = load(ranks);
    if (ranks.rank() > 0)
      return static_cast<void>(
          Cache{model, {.sequences = 1, .max_context = 128, .tokens = 128, .chunk = 128}});
    const Scheduler scheduler{model, {.sequences = 1, .max_context = 128, .tokens = 128}};
    for (;; std::this_thread::yield()) scheduler.counts();
  });
  CHECK(errors == Errors{"a rank has left", ""});
}

TEST_SUITE_END();

}  // namespace kjit::test
