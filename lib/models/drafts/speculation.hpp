// When a decoder drafts tokens, and how many.
#pragma once

#include "models/drafts/backoff.hpp"
#include "models/drafts/model_drafter.hpp"

namespace kjit::models {

class Speculation {
 public:
  /// With no model, drafts come from the context.
  Speculation(detail::DecoderState& decoder, const std::optional<Model>& draft_model);

  /// After each token that is generated.
  void count_token() { backoff_.count_token(); }

  bool is_due();

  /// Generates from one to `run.most` tokens, the first of which may be known. Gives the token after them, if
  /// that is.
  std::optional<int> advance(std::optional<int> first, const ops::Draw& how, const Run& run);

  void reset();

  DraftCounts counts;

 private:
  detail::DecoderState& decoder_;
  double token_cost_;
  std::unique_ptr<Drafter> drafter_;
  Backoff backoff_;
};

}  // namespace kjit::models
