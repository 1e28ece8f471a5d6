#pragma once

#include <kjit/serving/scheduler.hpp>

#include "models/config.hpp"
#include "ops/tokens/sample.hpp"

namespace kjit::serving {

/// A request that has been checked, and how far it has come.
struct Task {
  /// Throws, naming the field.
  Task(Request request, const models::ModelConfig& config, int max_context);

  /// With the token that is being drawn.
  int length() const { return static_cast<int>(tokens.size()) + (drawing_row ? 1 : 0); }

  /// Its last token is never fed.
  int most_fed() const { return prompt_size + max_tokens - 1; }

  std::span<const int> generated() const { return std::span{tokens}.subspan(prompt_size); }
  bool has_ended() const { return finish || error; }

  /// Takes a drawn token, which may end it.
  void accept(int token);

  std::vector<int> tokens;  // the prompt's, and then its own
  const int prompt_size;
  const int max_tokens;
  std::vector<int> end_tokens;  // in order
  const ops::Draw draw;
  const ops::Penalties penalties;
  const std::optional<int> log_probs;
  const decltype(Request::mask) mask;
  const decltype(Request::on_news) on_news;
  const std::string scope;  // of its prefixes: a hash, since a salt may be long

  std::uint64_t number = 0;  // in the order of arrival
  std::shared_ptr<detail::ReplyState> reply;
  std::optional<Finish> finish;
  std::exception_ptr error;

  // The policy's.
  std::optional<SequenceId> sequence;  // while it runs
  std::optional<int> drawing_row;      // of the latest step's logits
  std::optional<int> cached_tokens;    // once it has begun
  int junction = 0;                    // where its prompt leaves another's
};

using Tasks = std::vector<std::shared_ptr<Task>>;

}  // namespace kjit::serving
