// On the reference, whose bits never depend on the batch.

#include <atomic>
#include <thread>

#include "ops/tokens/sample.hpp"
#include "support/random_model.hpp"
#include "support/traffic.hpp"

namespace kjit::test {
namespace {

struct Served {
  Model load(std::string_view config = serving_configs()[0]) const {
    write_random_model(folder, config);
    return Model::load_reference(folder.path());
  }

  static Request endless() {
    return {.prompt = {1, 2, 3}, .max_tokens = 4000, .end_tokens = std::vector<int>{}};
  }

  TempDir folder;
};

void check_alone(const Model& model, const Request& request, const ReplyPart& reply) {
  Decoder decoder{model};
  decoder.prefill(request.prompt);
  for (std::size_t i = 0; i < reply.tokens.size(); decoder.step(reply.tokens[i++])) {
    const std::vector<float> logits = decoder.logits();
    REQUIRE(reply.tokens[i] == expected_token(request, std::span{reply.tokens}.first(i), logits));
    if (!request.log_probs) continue;
    const ops::LogProbs exact{logits};
    TokenLogProbs expected{static_cast<float>(exact.of(reply.tokens[i]))};
    for (const int token : exact.likeliest(*request.log_probs))
      expected.likeliest.emplace_back(token, exact.of(token));
    REQUIRE(reply.log_probs.at(i) == expected);
  }
}

}  // namespace

TEST_SUITE_BEGIN("serving");

TEST_CASE_FIXTURE(Served, "each request gets what a decoder gives it alone") {
  unsigned seed = 0;
  std::int64_t set_aside = 0;
  for (const std::string& config : serving_configs()) {
    INFO(config);
    const Model model = load(config);
    Scheduler scheduler{model, {.max_context = 350, .tokens = 512, .chunk = 70}};
    std::vector<Request> requests = random_requests(8, 350, ++seed, 60);
    for (Request& request : std::span{requests}.first(4)) {  // these outgrow the cache together
      request.prompt.resize(20);
      request.max_tokens = 150;
      request.end_tokens->clear();
    }
    const std::vector<ReplyPart> replies = answer_shuffled(scheduler, requests, 2 * seed);
    for (std::size_t i = 0; i < requests.size(); ++i) check_alone(model, requests[i], replies[i]);
    set_aside += scheduler.counts().set_aside;
    check_idle(scheduler);
  }
  CHECK(set_aside > 0);
}

TEST_CASE_FIXTURE(Served, "threads submit, cancel and leave, and each request ends once") {
  Scheduler scheduler{load(), {.max_context = 160, .tokens = 1024}};
  storm(scheduler, 240, 1);
  check_idle(scheduler);
}

TEST_CASE_FIXTURE(Served, "it sleeps, wakes and forgets its prefixes between other threads' requests") {
  Scheduler scheduler{load(), {.max_context = 160, .tokens = 1024}};
  std::atomic<bool> done = false;
  std::jthread other{[&] {
    while (!done) scheduler.reset_prefix_cache();
  }};
  storm(scheduler, 80, 2);
  const Request request{.prompt = {4, 5}, .max_tokens = 30, .end_tokens = std::vector<int>{}};
  Reply before = scheduler.submit(request);
  scheduler.sleep();
  const ReplyPart whole = before.poll();
  CHECK(whole.finish == Finish::max_tokens);
  Reply asleep = scheduler.submit(request);
  CHECK_ERROR(InvalidArgument, "asleep", asleep.read());
  scheduler.wake_up();
  CHECK(scheduler.submit(request).read_all().tokens == whole.tokens);
  done = true;
  check_idle(scheduler);
}

TEST_CASE_FIXTURE(Served, "a reply streams, and one that is not read holds up no other") {
  Scheduler scheduler{load()};
  Reply unread = scheduler.submit(endless());
  const Request request{.prompt = {4, 5}, .max_tokens = 30, .temperature = 1, .seed = 3};
  Reply reply = scheduler.submit(request);
  std::vector<int> streamed;
  for (ReplyPart part; !part.finish;) {
    part = reply.read();
    streamed.insert(streamed.end(), part.tokens.begin(), part.tokens.end());
  }
  CHECK(streamed ==
        Decoder{load()}.generate(request.prompt, {.max_tokens = 30, .temperature = 1, .seed = 3}));
  CHECK(unread.poll().tokens.size() >= streamed.size());
  unread = scheduler.submit(request);
  CHECK(unread.read_all().tokens == streamed);
  check_idle(scheduler);
  CHECK(scheduler.counts().generated_tokens < endless().max_tokens);
}

TEST_CASE_FIXTURE(Served, "with no seed, draws differ") {
  Scheduler scheduler{load()};
  const Request request{.prompt = {4}, .max_tokens = 20, .temperature = 5, .end_tokens = std::vector<int>{}};
  CHECK(scheduler.submit(request).read_all().tokens != scheduler.submit(request).read_all().tokens);
}

TEST_CASE_FIXTURE(Served, "a request that fails gives its tokens and then its error, and the others go on") {
  Scheduler scheduler{load()};
  Reply other = scheduler.submit({.prompt = {9}, .max_tokens = 20, .end_tokens = std::vector<int>{}});
  Request request = endless();
  request.mask = [](std::optional<int> latest, std::span<std::uint32_t> /*allowed*/) {
    if (latest) throw std::out_of_range{"of the mask"};
  };
  Reply throwing = scheduler.submit(request);
  request.mask = [](std::optional<int> /*latest*/, std::span<std::uint32_t> allowed) {
    std::ranges::fill(allowed, 0);
  };
  // A reply outlives the look at its error, since ThreadSanitizer cannot see how libstdc++ counts its owners.
  Reply impossible = scheduler.submit(request);
  CHECK_ERROR(Error, "ruled out by the mask", impossible.read());
  CHECK_ERROR(std::out_of_range, "of the mask", throwing.read_all());
  CHECK(throwing.read().tokens.size() == 1);
  CHECK_ERROR(std::out_of_range, "of the mask", throwing.poll());
  CHECK(other.read_all().tokens.size() == 20);
  check_idle(scheduler);

  plant_nan(folder, "norm.weight");
  Scheduler broken{Model::load_reference(folder.path())};
  Reply lost = broken.submit(endless());
  CHECK_ERROR(Error, "no token is possible", lost.read());
}

TEST_CASE_FIXTURE(Served, "prefixes are shared only under one salt, and a failed request leaves none") {
  Scheduler scheduler{load()};
  CHECK(scheduler.engine() == DecoderEngine::reference);
  Request request{.prompt = random_tokens(300), .max_tokens = 1};
  const auto cached_under = [&](const char* salt) {
    request.cache_salt = salt;
    return scheduler.submit(request).read_all().cached_tokens;
  };
  for (const int cached : {0, 256}) {
    for (const char* salt : {"", "a", "b"}) CHECK(cached_under(salt) == cached);
  }

  Request doomed{.prompt = request.prompt, .max_tokens = 1, .cache_salt = "c"};
  doomed.mask = [](std::optional<int> /*latest*/, std::span<std::uint32_t> allowed) {
    std::ranges::fill(allowed, 0);
  };
  Reply first = scheduler.submit(doomed);
  CHECK_THROWS_AS(first.read_all(), Error);
  CHECK(cached_under("c") == 0);
  Reply second = scheduler.submit(doomed);
  CHECK_THROWS_AS(second.read_all(), Error);
  CHECK(cached_under("c") == 256);  // which it did not compute
}

TEST_CASE_FIXTURE(Served, "evicted prefixes come back from host memory") {
  for (const std::string& config : serving_configs()) {
    INFO(config);
    check_host_cache(load(config));
  }
}

TEST_CASE_FIXTURE(Served, "closing cancels every request, and replies outlive the scheduler") {
  std::vector<Reply> replies;
  {
    Scheduler scheduler{load(), {.sequences = 2}};
    for (int i = 0; i < 5; ++i) replies.push_back(scheduler.submit(endless()));
    replies[0].read();
    scheduler.close();
    CHECK_ERROR(InvalidArgument, "the scheduler is closed", scheduler.submit(endless()));
    CHECK_ERROR(InvalidArgument, "the scheduler is closed", scheduler.counts());
  }
  for (Reply& reply : replies) CHECK(reply.poll().finish == Finish::cancelled);
}

TEST_CASE_FIXTURE(Served, "a callback may submit, cancel and close") {
  Scheduler scheduler{load()};
  std::optional<Reply> second;
  Request request = endless();
  request.on_news = [&] {
    if (second) return scheduler.close();
    second = scheduler.submit(endless());
    second->cancel();
  };
  CHECK(scheduler.submit(request).read_all().finish == Finish::cancelled);
  scheduler.close();
  CHECK(second->poll().finish == Finish::cancelled);
}

TEST_CASE_FIXTURE(Served, "wrong requests and options are refused by name") {
  const Model model = load();
  Scheduler scheduler{model, {.max_context = 100}};
  const auto refusal = [&](auto member, const auto& value) {
    Request request{.prompt = {1, 2}, .max_tokens = 98};
    request.*member = value;
    return message_of<InvalidArgument>([&] { scheduler.submit(request); });
  };
  CHECK_CONTAINS(refusal(&Request::prompt, std::vector<int>{}), "prompt: ");
  CHECK_CONTAINS(refusal(&Request::prompt, std::vector{301}), "prompt: ");
  CHECK_CONTAINS(refusal(&Request::prompt, std::vector<int>(100)), "prompt: its 100 tokens");
  CHECK_CONTAINS(refusal(&Request::max_tokens, 99), "the prompt has 2 tokens, and max_context is 100");
  CHECK_CONTAINS(refusal(&Request::max_tokens, 0), "max_tokens");
  CHECK_CONTAINS(refusal(&Request::temperature, -1), "temperature");
  CHECK_CONTAINS(refusal(&Request::repetition_penalty, 0), "repetition_penalty");
  CHECK_CONTAINS(refusal(&Request::frequency_penalty, NAN), "frequency_penalty");
  CHECK_CONTAINS(refusal(&Request::log_probs, 33), "log_probs");

  CHECK_ERROR(InvalidArgument, "sequences", Scheduler{model, {.sequences = 0}});
  CHECK_ERROR(InvalidArgument, "tokens", Scheduler{model, {.tokens = -5}});
  CHECK_ERROR(InvalidArgument, "would not fit a cache of 256",
              Scheduler{model, {.max_context = 300, .tokens = 256}});
  CHECK_ERROR(InvalidArgument, "with batch_invariant",
              Scheduler{model, {.chunk = 8, .batch_invariant = true}});
  CHECK_ERROR(InvalidArgument, "engine", Scheduler{model, {.engine = DecoderEngine::megakernel}});
}

TEST_SUITE_END();

}  // namespace kjit::test
