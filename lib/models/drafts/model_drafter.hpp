#pragma once

#include "models/decoder_state.hpp"
#include "models/drafts/drafter.hpp"

namespace kjit::models {

/// Throws if the vocabularies differ by more than padding.
void require_same_tokens(const ModelConfig& config, const Model& draft_model);

/// Proposes what a smaller model draws. Both draw with the same noise, so they agree about as often as they
/// can.
class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(const Model& model, const detail::DecoderState& checker);

  bool is_hopeful(std::span<const int> context) override;
  std::vector<int> propose(std::span<const int> context, int next, int most, const ops::Draw& how) override;
  double cost() const override { return cost_; }
  void reset() override { own_.reset(); }

 private:
  detail::DecoderState own_;
  int shared_vocabulary_;
  double cost_;
};

}  // namespace kjit::models
