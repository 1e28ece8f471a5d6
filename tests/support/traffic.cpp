#include "support/traffic.hpp"

#include <atomic>
#include <deque>
#include <numeric>
#include <thread>

#include "ops/tokens/sample.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"

namespace kjit::test {
namespace {

void forbid_some(std::optional<int> latest, std::span<std::uint32_t> allowed) {
  std::ranges::fill(allowed, 0x1249249U << latest.value_or(1) % 3);
}

void choose_settings(Request& request, Random& random) {
  request.seed = random.between(0, 1 << 20);
  request.temperature = random.one_of({0.0, 0.7, 1.0});
  request.top_k = random.one_of({0, 0, 20});
  request.top_p = random.one_of({1.0, 1.0, 0.9});
  request.min_p = random.one_of({0.0, 0.0, 0.05});
  request.repetition_penalty = random.one_of({1.0, 1.0, 1.0, 1.5});
  request.presence_penalty = random.one_of({0.0, 0.0, 0.0, 1.0});
  request.frequency_penalty = random.one_of({0.0, 0.0, 0.0, 0.5});
  request.end_tokens = random_tokens(random.between(0, 2), random.between(1, 1000));
  request.log_probs = random.one_of<std::optional<int>>({{}, 0, 3, 7});
  if (random.between(0, 7) == 0) request.mask = forbid_some;
  const std::int64_t seed = *request.seed;
  request.parallel_mask = seed % 2 == 0;
  if (seed % 5 == 0) request.logit_bias = {{request.prompt[0], 3}, {static_cast<int>(seed % 100), -2.5}};
  if (seed % 7 == 0) request.prompt_log_probs = static_cast<int>(seed % 4);
  if (seed % 9 == 0 && !request.end_tokens->empty()) {  // it would end at once
    request.min_tokens = (request.max_tokens + 1) / 2;
    request.logit_bias[request.end_tokens->front()] = 50;
  }
}

/// One of a storm's.
struct Order {
  Request request;
  std::shared_ptr<std::atomic<int>> news = std::make_shared<std::atomic<int>>();
  std::optional<Reply> reply{};
  bool cancelled = false;
};

void check_end(Order& order) {
  const ReplyPart whole = order.reply->read_all();
  const std::vector<int>& ends = *order.request.end_tokens;
  const auto first_end = std::ranges::find_first_of(whole.tokens, ends);
  if (whole.finish == Finish::end_token) {
    CHECK(whole.tokens.end() - first_end == 1);
  } else {
    CHECK(first_end == whole.tokens.end());
    CHECK((whole.finish == Finish::max_tokens ? std::ssize(whole.tokens) == order.request.max_tokens
                                              : order.cancelled));
  }
  CHECK(whole.log_probs.size() == (order.request.log_probs ? whole.tokens.size() : 0));
  const bool is_scored = order.request.prompt_log_probs && !whole.tokens.empty();
  CHECK(whole.prompt_log_probs.size() == (is_scored ? order.request.prompt.size() - 1 : 0));

  // The scheduler lets go of the callback when it is done with the request, and has then said all that it
  // will.
  while (order.news.use_count() > 1) std::this_thread::yield();
  CHECK(*order.news == std::ssize(whole.tokens) + (whole.finish == Finish::cancelled ? 1 : 0));
  const ReplyPart after = order.reply->poll();
  CHECK((after.tokens.empty() && after.finish == whole.finish));
}

void spoil(Request& request, Random& random) {
  switch (random.between(0, 3)) {
    case 0:
      return request.prompt.clear();
    case 1:
      return request.prompt.push_back(-1);
    case 2:
      request.max_tokens = 1 << 30;
      return;
    default:
      request.top_p = NAN;
  }
}

void storm_from_one_thread(Scheduler& scheduler, int count, unsigned seed) {
  constexpr std::size_t at_once = 40;
  Random random{seed};
  std::deque<Order> open;
  int made = 0;
  for (Request& request :
       random_requests(count, scheduler.max_context(), seed, scheduler.max_context() * 3 / 4)) {
    // Bursts of requests that start small and grow have others preempted.
    if (++made % 100 < 12)
      request = {
          .prompt = {1, 2}, .max_tokens = scheduler.max_context() - 2, .end_tokens = std::vector<int>{}};
    const int fate = random.between(0, 19);
    if (fate == 0) {
      spoil(request, random);
      CHECK_THROWS_AS(scheduler.submit(request), InvalidArgument);
    } else if (fate == 1) {
      scheduler.submit(request);
    } else {
      Order& order = open.emplace_back(Order{request});
      request.on_news = [news = order.news] { ++*news; };
      order.reply = scheduler.submit(std::exchange(request, {}));
    }
    if (fate > 16 && !open.empty()) {
      Order& victim = open[random.between(0, static_cast<int>(open.size()) - 1)];
      victim.cancelled = true;
      victim.reply->cancel();
    }
    for (; open.size() > at_once; open.pop_front()) check_end(open.front());
  }
  for (Order& order : open) check_end(order);
}

}  // namespace

std::vector<Request> random_requests(int count, int longest, unsigned seed, int most_generated) {
  Random random{seed};
  std::vector<Request> requests(count);
  for (int i = 0; i < count; ++i) {
    Request& request = requests[i];
    request.max_tokens = random.between(1, random.coin() ? most_generated : most_generated / 8);
    const int room = longest - request.max_tokens;
    request.prompt =
        random_tokens(random.between(1, random.coin() ? room : std::min(room, 20)), seed * count + i + 1);
    if (i > 0 && random.coin()) {
      const std::vector<int>& earlier = requests[random.between(std::max(i - 8, 0), i - 1)].prompt;
      const int shared = std::min<int>(static_cast<int>(earlier.size()), random.one_of({room / 2, room}));
      request.prompt.insert(request.prompt.begin(), earlier.begin(), earlier.begin() + shared);
      request.prompt.resize(std::min<std::size_t>(request.prompt.size(), room));
    }
    choose_settings(request, random);
  }
  return requests;
}

std::vector<ReplyPart> answer_shuffled(Scheduler& scheduler, const std::vector<Request>& requests,
                                       unsigned seed) {
  std::vector<std::size_t> order(requests.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937{seed});
  const std::size_t at_once = seed % 2 == 0 ? requests.size() : std::size_t{seed} * seed * 4;
  std::vector<Reply> replies;
  std::vector<ReplyPart> answers(requests.size());
  for (std::size_t i = 0; i < order.size() + at_once; ++i) {
    if (i < order.size()) replies.push_back(scheduler.submit(requests[order[i]]));
    if (i >= at_once) answers[order[i - at_once]] = replies[i - at_once].read_all();
  }
  return answers;
}

void storm(Scheduler& scheduler, int count, unsigned seed) {
  constexpr int threads = 4;
  std::array<std::jthread, threads> clients;
  for (int i = 0; i < threads; ++i)
    clients.at(i) =
        std::jthread{storm_from_one_thread, std::ref(scheduler), count / threads, seed * threads + i};
}

void check_idle(const Scheduler& scheduler) {
  while (scheduler.counts().running + scheduler.counts().waiting > 0) std::this_thread::yield();
  CHECK(scheduler.counts().free_tokens == scheduler.tokens());
}

int expected_token(const Request& request, std::span<const int> generated, std::span<const float> logits) {
  std::vector<std::uint32_t> allowed((logits.size() + 31) / 32, ~0U);
  if (request.mask) request.mask(generated.empty() ? std::nullopt : std::optional{generated.back()}, allowed);
  const auto repetition = static_cast<float>(request.repetition_penalty);
  std::vector<float> adjusted(logits.size(), -HUGE_VALF);
  for (int token = 0; token < std::ssize(logits); ++token) {
    if ((allowed[token / 32] >> token % 32 & 1U) == 0) continue;
    const auto times = static_cast<int>(std::ranges::count(generated, token));
    if (std::ssize(generated) < request.min_tokens && std::ranges::count(*request.end_tokens, token) > 0)
      continue;
    float& logit = adjusted[token] = logits[token];
    if (request.logit_bias.contains(token)) logit += static_cast<float>(request.logit_bias.at(token));
    // As transformers defines the first penalty, and OpenAI the others.
    if (times > 0 || std::ranges::count(request.prompt, token) > 0)
      logit = logit < 0 ? logit * repetition : logit / repetition;
    if (times > 0) logit -= static_cast<float>(request.presence_penalty + request.frequency_penalty * times);
  }
  return ops::Draw{request.temperature, request.top_k, request.top_p, *request.seed, request.min_p}.choose(
      adjusted, std::ssize(request.prompt) + std::ssize(generated), 0);
}

void check_host_cache(const Model& model) {
  for (const std::optional<Model>& draft_model : {std::optional<Model>{}, {model}}) {
    for (const std::int64_t bytes : {0, 32 << 20}) {
      Scheduler scheduler{model,
                          {.sequences = 2,
                           .max_context = 500,
                           .tokens = 512,
                           .batch_invariant = true,
                           .draft_model = draft_model,
                           .always_draft = true,
                           .host_cache_bytes = bytes}};
      const auto answer = [&](unsigned seed) {
        return scheduler
            .submit({.prompt = random_tokens(400, seed),
                     .max_tokens = 12,
                     .end_tokens = std::vector<int>{},
                     .log_probs = 2})
            .read_all();
      };
      std::array<ReplyPart, 5> first;
      for (unsigned seed = 0; seed < 5; ++seed) first.at(seed) = answer(seed);
      check_idle(scheduler);
      const auto accepted = scheduler.draft_counts().accepted;
      for (unsigned seed = 0; seed < 5; ++seed) CHECK((answer(seed).log_probs == first.at(seed).log_probs));
      check_idle(scheduler);
      CHECK(scheduler.counts().cached_tokens == (bytes > 0 ? 5 * 384 : 0));
      CHECK(scheduler.draft_counts().accepted == 2 * accepted);
    }
  }
}

std::vector<std::string> serving_configs() {
  std::vector<std::string> configs = cache_configs();
  configs.push_back(
      replaced(configs[2], R"("model_type": "mistral", "sliding_window": 130)",
               R"("model_type": "phi3", "original_max_position_embeddings": 200, "partial_rotary_factor": 0.5,
      "rope_scaling": {"type": "longrope", "short_factor": [1, 1, 2, 2], "long_factor": [2, 3, 5, 9]})"));
  return configs;
}

}  // namespace kjit::test
