#include "eval/load.hpp"

#include <algorithm>
#include <random>

#include "core/stopwatch.hpp"

namespace kjit::models {

LoadRates measure_load(Scheduler& scheduler, const Load& load) {
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run has the same prompts
  const auto seconds_for = [&](int count, int generate) {
    std::vector<Request> requests(count, {std::vector<int>(load.prompt), generate});
    for (Request& request : requests) {
      std::ranges::generate(request.prompt,
                            [&] { return static_cast<int>(random() % scheduler.vocabulary()); });
      request.end_tokens.emplace();
    }
    const Stopwatch clock;
    std::vector<Reply> replies;
    replies.reserve(requests.size());
    for (Request& request : requests) replies.push_back(scheduler.submit(std::move(request)));
    for (Reply& reply : replies) reply.read_all();
    return clock.microseconds() / 1e6;
  };
  seconds_for(std::min(load.requests, 20), std::min(load.generate, 8));
  const double seconds = seconds_for(load.requests, load.generate);
  return {seconds, 1.0 * load.requests * load.generate / seconds, scheduler.counts().set_aside};
}

}  // namespace kjit::models
