#include "cli/chat.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/log.hpp"

namespace kjit::cli {
namespace {

/// `context` is what the decoder holds. A template may write earlier turns anew, and then that is of no use.
std::string answer(Decoder& decoder, Language& language, const std::vector<int>& prompt,
                   std::vector<int>& context, GenerateOptions how) {
  if (prompt.size() <= context.size() || !std::equal(context.begin(), context.end(), prompt.begin()))
    decoder.reset();
  how.max_tokens = std::min(how.max_tokens, decoder.max_context() - static_cast<int>(prompt.size()));
  std::string text;
  const auto say = [&](std::optional<int> token) {
    const std::string more = language.decode(token);
    show(more);
    text += more;
    return true;
  };
  how.on_token = say;
  const std::vector<int> tokens = decoder.generate(std::span{prompt}.subspan(decoder.position()), how);
  say({});
  show("\n");
  if (std::ranges::count(*how.end_tokens, tokens.back()) == 0)
    log::warn("the answer was cut off after {} tokens, by --max-tokens or --max-context", tokens.size());
  context = prompt;
  context.insert(context.end(), tokens.begin(), tokens.end());
  return text;
}

}  // namespace

Status chat(Decoder& decoder, Language& language, std::vector<Message> messages, const GenerateOptions& how,
            bool allow_special_tokens) {
  Status status = success;
  std::vector<int> context;
  while (const std::optional<std::string> line = language.read_turn()) {
    messages.emplace_back("user", *line);
    const std::vector<int> prompt = language.encode_chat(messages, allow_special_tokens);
    if (std::ssize(prompt) < decoder.max_context()) {
      messages.emplace_back("assistant", answer(decoder, language, prompt, context, how));
      continue;
    }
    messages.pop_back();
    status = complain(
        fmt::format("the context is full: with this turn the chat has {} tokens, and --max-context is {}",
                    prompt.size(), decoder.max_context()),
        bad_input);
  }
  return status;
}

}  // namespace kjit::cli
