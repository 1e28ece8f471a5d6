#include "models/measures/rates.hpp"

#include <algorithm>
#include <random>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"
#include "models/decoder_state.hpp"
#include "models/measures/scorer.hpp"

namespace kjit::models {
namespace {

constexpr int timed_runs = 3;

std::vector<int> random_tokens(const Model& model, std::size_t count) {
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run has the same prompts
  std::vector<int> tokens(count);
  for (int& token : tokens) token = static_cast<int>(random() % model.vocabulary());
  return tokens;
}

/// `run(hear)` calls `hear()` when it has the first tokens, and after each step.
Rates median_rates(const Workload& workload, const std::function<void(const std::function<void()>&)>& run) {
  std::vector<double> prefill;
  std::vector<double> decode;
  for (int i = -1; i < timed_runs; ++i) {
    const Stopwatch clock;
    double first = 0;
    double last = 0;
    run([&] { (first == 0 ? first : last) = clock.microseconds(); });
    if (i < 0) continue;
    prefill.push_back(1e6 * workload.batch * workload.prompt / first);
    decode.push_back(1e6 * workload.batch * workload.generate / (last - first));
  }
  return {median(prefill), median(decode)};
}

void require_engine(const Workload& workload, DecoderEngine engine) {
  if (workload.engine && engine != workload.engine)
    fail<Unavailable>("the {} cannot run here", to_string(*workload.engine));
}

Rates rates_of_decoder(const Model& model, const Workload& workload) {
  Decoder decoder{model, {.max_context = workload.prompt + workload.generate + 1, .engine = workload.engine}};
  require_engine(workload, decoder.engine());
  const std::vector<int> prompt = random_tokens(model, workload.prompt);
  Rates rates = median_rates(workload, [&](const std::function<void()>& hear) {
    decoder.generate(prompt, {.max_tokens = workload.generate + 1,
                              .end_tokens = std::vector<int>{},
                              .on_token = [&](int /*token*/) {
                                hear();
                                return true;
                              }});
    decoder.logits();  // so that the next run does not wait for this one's last step
    decoder.reset();
  });
  rates.engine = decoder.engine();
  return rates;
}

Rates rates_of_batch(const Model& model, const Workload& workload) {
  Cache cache{model,
              {.sequences = workload.batch,
               .max_context = workload.prompt + workload.generate,
               .dtype = workload.cache_dtype,
               .chunk = std::max(workload.batch, CacheOptions{}.chunk),
               .engine = workload.engine}};
  Drawer drawer{*cache_state(cache).gpu, workload.batch};
  const std::vector<int> prompts = random_tokens(model, std::int64_t{workload.batch} * workload.prompt);
  std::vector<Feed> batch(workload.batch);
  for (Feed& feed : batch) feed.sequence = cache.add();
  Rates rates = median_rates(workload, [&](const std::function<void()>& hear) {
    std::span<const int> tokens = prompts;
    for (int step = 0; step <= workload.generate; ++step) {
      const std::size_t each = tokens.size() / batch.size();
      for (std::size_t i = 0; i < batch.size(); ++i) batch[i].tokens = tokens.subspan(i * each, each);
      drawer.draw(model.forward(cache, batch), ops::Draw{0, 0, 1, 0}, 0);
      drawer.fetch();
      tokens = drawer.wait();
      if (std::ranges::count(tokens, ops::no_token) > 0) fail<Error>("{}", no_token_message);
      hear();
    }
    for (const Feed& feed : batch) cache.truncate(feed.sequence, 0);
  });
  rates.engine = cache.engine();
  require_engine(workload, rates.engine);
  return rates;
}

}  // namespace

Rates measure_rates(const Model& model, const Workload& workload) {
  return workload.fits_decoder() ? rates_of_decoder(model, workload) : rates_of_batch(model, workload);
}

double measure_checking_rate(const Model& model, const Workload& workload, int drafts) {
  const DecoderOptions options{.max_context = workload.prompt + workload.generate + 1 + drafts,
                               .drafts = drafts};
  detail::DecoderState decoder{model, {state_of(model).config, options, true}};
  if (!decoder.checks_drafts)
    fail<Unavailable>("checking drafts needs the megakernel, which cannot run here");
  const std::vector<int> prompt = random_tokens(model, workload.prompt);
  const ops::Draw greedy{0, 0, 1, 0};
  const auto run = [&](const std::function<void()>& hear) {
    decoder.feed(prompt, false);
    std::vector<int> tokens = random_tokens(model, drafts + 1);
    while (decoder.position() <= workload.prompt + workload.generate) {
      const auto next = decoder.check(tokens, greedy, [](int /*token*/) { return true; }).next;
      tokens[0] = next ? *next : decoder.draw(greedy);
      hear();
    }
    decoder.reset();
  };
  return median_rates(workload, run).decode;
}

double measure_scoring_rate(const Model& model, int window) {
  Scorer scorer{model, {}, window, {}};
  const std::vector<int> text = random_tokens(model, window);
  std::vector<double> rates;
  for (int i = -1; i < timed_runs; ++i) {
    const Stopwatch clock;
    scorer.add(text);
    if (const auto tokens = static_cast<double>(scorer.finish().tokens); i >= 0)
      rates.push_back(1e6 * tokens / clock.microseconds());
  }
  return median(rates);
}

}  // namespace kjit::models
