#pragma once

#include "models/engines/composed_engine.hpp"
#include "ops/tokens/sample.hpp"

namespace kjit::models {

inline constexpr std::string_view no_token_message =
    "no token is possible: every logit is NaN or minus infinity, as from a weight that is not finite";

/// Draws tokens on the GPU, into the place that an engine's next step takes them from.
class Drawer {
 public:
  Drawer(ComposedEngine& engine, int rows)
      : engine_{engine},
        tokens_{engine.next_tokens().slice(0, 0, rows)},
        drawn_{engine.arena.context, static_cast<std::size_t>(rows)} {
    const TensorView logits = engine.step_logits().slice(0, 0, rows).slice(1, 0, engine.config.vocabulary);
    engine.arena.add(workspace_, DType::u8, {(*engine.plan.sample).workspace_bytes({logits, tokens_})});
    engine.arena.allocate("the sampler's workspace");
  }

  void draw(const ConstTensorView& logits, const ops::Draw& how, int position) const {
    (*engine_.plan.sample)
        .execute(
            engine_.stream(),
            {logits, tokens_, how.temperature, how.top_k, how.top_p, how.seed, {}, position, workspace_});
  }

  /// Starts them on their way to the host.
  void fetch() {
    engine_.stream().copy(drawn_.data(), tokens_.data, bytes_of(tokens_));
    fetched_.record(engine_.stream());
  }

  std::span<const int> wait() const {
    fetched_.synchronize();
    return drawn_;
  }

 private:
  const ComposedEngine& engine_;
  TensorView tokens_;
  TensorView workspace_;
  PinnedBuffer<int> drawn_;
  Event fetched_{engine_.arena.context};
};

}  // namespace kjit::models
