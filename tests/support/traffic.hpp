// A scheduler under random use.
#pragma once

#include "support/support.hpp"

namespace kjit::test {

/// With every kind of setting, and seeds. Many begin as an earlier one does. Each fits a context of
/// `longest`.
std::vector<Request> random_requests(int count, int longest, unsigned seed, int most_generated = 40);

/// Their replies, in their own order. They arrive in another, and some only once others have ended.
std::vector<ReplyPart> answer_shuffled(Scheduler& scheduler, const std::vector<Request>& requests,
                                       unsigned seed);

/// From several threads, with cancellations and bad requests. Checks that each ends once, and as it should.
void storm(Scheduler& scheduler, int count, unsigned seed);

/// Waits for a scheduler that has been left alone, and checks that every page is back.
void check_idle(const Scheduler& scheduler);

/// That prompts which others have evicted come back from host memory with the bits that they had, and so do a
/// draft model's.
void check_host_cache(const Model& model);

/// What a request draws from logits, by the rules of the `sample` op.
int expected_token(const Request& request, std::span<const int> generated, std::span<const float> logits);

/// `cache_configs`, and one with longrope that turns at 200 tokens.
std::vector<std::string> serving_configs();

}  // namespace kjit::test
