// How tokens are drawn, by a Decoder and by a Scheduler.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace kjit {

/// Called once before each draw, with the token drawn before, if any. It clears bit t % 32 of word t / 32 to
/// rule out token t. What it throws ends its own request alone.
using TokenMask = std::function<void(std::optional<int> latest, std::span<std::uint32_t> allowed)>;

/// Under the softmax of the model's logits, before any penalty, mask or temperature.
struct TokenLogProbs {
  bool operator==(const TokenLogProbs&) const = default;

  float log_prob = 0;
  std::vector<std::pair<int, float>> likeliest{};
};

/// Of speculative decoding, since a Decoder or a Scheduler was made.
struct DraftCounts {
  std::int64_t checked = 0;
  std::int64_t accepted = 0;
};

}  // namespace kjit

/// The members that GenerateOptions and Request share. They are no base class, since a designated initialiser
/// cannot name a base's members. Those from `temperature` to the penalties are as for the `sample` op, but
/// greedy by default.
#define KJIT_SAMPLING_SETTINGS(usual_seed)                                                           \
  int max_tokens = 128;                                                                              \
  double temperature = 0;                                                                            \
  int top_k = 0;                                                                                     \
  double top_p = 1;                                                                                  \
  double min_p = 0;                                                                                  \
  std::optional<std::int64_t> seed = usual_seed; /* with none, a random one */                       \
  double repetition_penalty = 1;                                                                     \
  double presence_penalty = 0;                                                                       \
  double frequency_penalty = 0;                                                                      \
  std::optional<std::vector<int>> end_tokens{}; /* by default the model's */                         \
  std::optional<int> log_probs{}; /* asks for each token's, and those of 0 to 32 of the likeliest */ \
  ::kjit::TokenMask mask{};                                                                          \
  int min_tokens = 0;                 /* no end token is drawn before so many others */              \
  std::map<int, double> logit_bias {} /* by token; it is added before the penalties */
