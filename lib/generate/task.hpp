#pragma once

#include <chrono>

#include <kjit/serving/scheduler.hpp>

#include "generate/speculative/acceptance.hpp"
#include "kv_cache/pass.hpp"
#include "model/config.hpp"
#include "ops/tokens/sample.hpp"

namespace kjit::models {

inline constexpr std::string_view no_token_message =
    "no token is possible: every logit is NaN or minus infinity, as from a weight that is not finite";

inline constexpr int most_biases = 2048;  // of a row

/// A request whose settings have been checked, and how far it has come.
struct Task {
  /// Throws, naming the field.
  Task(Request request, const ModelConfig& config);

  /// With the token that is being drawn, but not the drafts before that.
  int length() const { return static_cast<int>(tokens.size()) + (row ? 1 : 0); }
  int tokens_left() const { return max_tokens - static_cast<int>(generated.size()); }

  /// Its last token is fed only if the sequence goes on after it.
  int most_fed() const {
    return static_cast<int>(tokens.size()) + tokens_left() - (borrows_sequence ? 0 : 1);
  }

  bool has_ended() const { return finish || error; }
  bool is_end(int token) const { return std::ranges::binary_search(end_tokens, token); }

  /// Whether some of its prompt's log-probabilities are still to be planned.
  bool scores_prompt() const { return prompt_log_probs && scored < prompt_size - 1; }

  /// By token, for the draw that comes after so many generated ones.
  const std::map<int, double>& biases(int count) const {
    return count < min_tokens_ ? early_biases_ : biases_;
  }

  /// Whether its draws after so many generated tokens need only the logits' argmax.
  bool is_greedy(int count) const {
    return draw.inverse_temperature == 0 && penalties == ops::Penalties{} && !mask && !log_probs &&
           biases(count).empty();
  }
  bool is_greedy() const { return is_greedy(static_cast<int>(generated.size())); }

  /// Takes a drawn token, which may end it.
  void take(int token);

  /// Writes the mask for the token that comes after so many generated ones, the last of which is `latest`.
  /// If the mask throws, none is allowed.
  void allow(int count, std::optional<int> latest, std::span<std::uint32_t> words);

  std::vector<int> tokens;  // the prompt's, and then its own
  std::vector<int> generated;
  std::vector<TokenLogProbs> scores;  // of those, if it asks, until they are handed over
  std::vector<TokenLogProbs> prompt_scores;

  const int prompt_size;
  const int max_tokens;
  std::vector<int> end_tokens;  // in order
  const ops::Draw draw;
  const ops::Penalties penalties;
  const std::optional<int> log_probs;
  const std::optional<int> prompt_log_probs;
  const TokenMask mask;
  const bool parallel_mask;
  const decltype(Request::on_news) on_news;
  const std::string scope;  // of its prefixes: a hash, since a salt may be long

  std::uint64_t number = 0;  // in the order of arrival
  const std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();
  std::optional<std::chrono::duration<double>> queued;
  std::shared_ptr<detail::ReplyState> reply;
  std::optional<Finish> finish;
  std::exception_ptr error;
  Acceptance acceptance;
  bool may_draft = true;

  // The policy's.
  std::optional<SequenceId> sequence;  // while it runs
  bool borrows_sequence = false;       // which is then its caller's to remove
  std::optional<int> cached_tokens;    // once it has begun
  int junction = 0;                    // where its prompt leaves another's
  int scored = 0;                      // of its prompt's positions, with those under way

  // While the sampler draws for it.
  std::optional<int> row;   // the first of the latest step's logits
  std::vector<int> drafts;  // that the further rows check
  int first_snapshot = 0;
  int scoring_row = 0;  // the first of the rows that score its prompt,
  int scoring = 0;      // and their count

 private:
  const int min_tokens_;
  const std::map<int, double> biases_;
  std::map<int, double> early_biases_;  // which rule out the end tokens too
  std::vector<std::uint32_t> allowed_;
  int allowed_after_ = -1;
  std::exception_ptr mask_error_;
};

using Tasks = std::vector<std::shared_ptr<Task>>;

/// One step of the loop, from when it is planned until it is queued.
struct StepPlan {
  /// A task's part in it.
  struct Part {
    int drafts() const { return std::max(static_cast<int>(ids.size()) - 1, 0); }

    std::shared_ptr<Task> task;
    int count;  // of tokens that stay in any case
    bool draws;
    std::vector<int> ids{};        // of a lone such token, and then of the drafts after it
    std::vector<float> chances{};  // of those, if the drafter says
    int scoring = 0;               // rows that score its prompt, which come before those of its draw
    int row = 0;
    bool shifted = false;  // it follows drafts that were still being checked
  };

  std::vector<PageCopy> moves;  // of pages, before anything else
  std::vector<Pass> passes;
  std::vector<Part> parts;  // in the order of the passes' pieces
  int rows = 0;             // of logits
};

}  // namespace kjit::models
