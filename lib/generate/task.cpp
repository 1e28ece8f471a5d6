#include "generate/task.hpp"

#include <algorithm>
#include <random>
#include <utility>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::models {
namespace {

std::int64_t random_seed() {
  thread_local std::random_device source;
  return std::uniform_int_distribution<std::int64_t>{}(source);
}

float checked_penalty(std::string_view field, double value, double least) {
  constexpr double most = 1000;
  if (!(value >= least && value <= most)) fail("{}: expected {} to {}, got {}", field, least, most, value);
  return static_cast<float>(value);
}

}  // namespace

Task::Task(Request request, const ModelConfig& config)
    : tokens{std::move(request.prompt)},
      prompt_size{static_cast<int>(tokens.size())},
      max_tokens{request.max_tokens},
      end_tokens{std::move(request.end_tokens).value_or(config.end_tokens)},
      draw{request.temperature, request.top_k, request.top_p, request.seed ? *request.seed : random_seed(),
           request.min_p},
      penalties{checked_penalty("repetition_penalty", request.repetition_penalty, 1e-3),
                checked_penalty("presence_penalty", request.presence_penalty, -1000),
                checked_penalty("frequency_penalty", request.frequency_penalty, -1000)},
      log_probs{request.log_probs},
      prompt_log_probs{request.prompt_log_probs},
      mask{std::move(request.mask)},
      parallel_mask{request.parallel_mask},
      on_news{std::move(request.on_news)},
      scope{request.cache_salt.empty() ? "" : Hasher{}.add(request.cache_salt).hex()},
      min_tokens_{request.min_tokens},
      biases_{std::move(request.logit_bias)} {
  ops::require_range("log_probs", log_probs.value_or(0), 0, device::max_top_count);
  ops::require_range("prompt_log_probs", prompt_log_probs.value_or(0), 0, device::max_top_count);
  ops::require_range("min_tokens", min_tokens_, 0, std::max(max_tokens, 0), "max_tokens");
  std::ranges::sort(end_tokens);
  for (const auto& [token, value] : biases_) {
    blaming("logit_bias", [&, token = token] { config.require_tokens({&token, 1}); });
    if (!(value <= 1e6)) fail("logit_bias: expected values up to 1e6, got {}", value);
  }
  if (min_tokens_ > 0) early_biases_ = biases_;
  for (const int token : end_tokens) {
    if (min_tokens_ > 0 && token >= 0 && token < config.vocabulary) early_biases_[token] = -HUGE_VAL;
  }
  if (biases(0).size() > most_biases)
    fail("logit_bias: it may have {} tokens, with the end tokens if there is a min_tokens", most_biases);
}

void Task::take(int token) {
  if (token == ops::no_token) {
    const Error none{fmt::format("{}{}", no_token_message, mask ? ", or is ruled out by the mask" : "")};
    error = mask_error_ ? mask_error_ : std::make_exception_ptr(none);
    return;
  }
  tokens.push_back(token);
  generated.push_back(token);
  acceptance.count_token();
  if (tokens_left() == 0) finish = Finish::max_tokens;
  if (is_end(token)) finish = Finish::end_token;
}

void Task::allow(int count, std::optional<int> latest, std::span<std::uint32_t> words) {
  if (std::exchange(allowed_after_, count) != count) {  // a Decoder may begin a draw again
    allowed_.assign(words.size(), ~0U);
    try {
      mask(latest, allowed_);
    } catch (...) {
      mask_error_ = std::current_exception();
      std::ranges::fill(allowed_, 0);
    }
  }
  std::ranges::copy(allowed_, words.begin());
}

}  // namespace kjit::models
