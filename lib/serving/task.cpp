#include "serving/task.hpp"

#include <algorithm>
#include <random>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "models/engines/drawer.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::serving {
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

Task::Task(Request request, const models::ModelConfig& config, int max_context)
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
      mask{std::move(request.mask)},
      on_news{std::move(request.on_news)},
      scope{request.cache_salt.empty() ? "" : Hasher{}.add(request.cache_salt).hex()} {
  if (std::ssize(tokens) >= max_context)
    fail("prompt: its {} tokens leave no room for another, since max_context is {}", tokens.size(),
         max_context);
  blaming("prompt", [&] { config.require_tokens(tokens); });
  ops::require_range(
      "max_tokens", max_tokens, 1, max_context - prompt_size,
      fmt::format("the prompt has {} tokens, and max_context is {}", prompt_size, max_context));
  ops::require_range("log_probs", log_probs.value_or(0), 0, device::max_top_count);
  std::ranges::sort(end_tokens);
}

void Task::accept(int token) {
  if (token == ops::no_token) {
    error = std::make_exception_ptr(
        Error{fmt::format("{}{}", models::no_token_message, mask ? ", or is ruled out by the mask" : "")});
    return;
  }
  tokens.push_back(token);
  if (std::ssize(generated()) == max_tokens) finish = Finish::max_tokens;
  if (std::ranges::binary_search(end_tokens, token)) finish = Finish::end_token;
}

}  // namespace kjit::serving
