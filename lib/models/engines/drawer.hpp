#pragma once

#include <numeric>
#include <utility>

#include "models/engines/composed_engine.hpp"
#include "ops/tokens/sample.hpp"

namespace kjit::models {

inline constexpr std::string_view no_token_message =
    "no token is possible: every logit is NaN or minus infinity, as from a weight that is not finite";

/// Draws tokens on the GPU, into the place that an engine's next step takes them from.
class Drawer {
 public:
  Drawer(ComposedEngine& engine, int rows) : Drawer{engine, engine.drawn().slice(0, 0, rows)} {}

  /// Into another place.
  Drawer(ComposedEngine& engine, const TensorView& tokens)
      : engine_{engine},
        tokens_{tokens},
        drawn_{engine.arena.context, static_cast<std::size_t>(tokens.shape[0])} {
    Sampler::Args largest{.logits = engine.step_logits().slice(1, 0, engine.config.vocabulary),
                          .tokens = tokens,
                          .log_probs = shaped(engine.step_logits(), tokens.shape)};
    largest.logits.shape[0] = tokens.shape[0];
    engine.arena.add(workspace_, DType::u8, {(*engine.plan.sample).workspace_bytes(largest)});
    engine.arena.allocate("the sampler's workspace");
  }

  /// `rows` may have tensors that take the place of the settings.
  void draw(const ConstTensorView& logits, const ops::Draw& how, int position,
            Sampler::Args rows = {}) const {
    rows.logits = logits;
    rows.tokens = tokens_.slice(0, 0, logits.shape[0]);
    rows.temperature = how.temperature;
    rows.top_k = how.top_k;
    rows.top_p = how.top_p;
    rows.seed = how.seed;
    rows.start_position = position;
    rows.workspace = workspace_;
    (*engine_.plan.sample).execute(engine_.stream(), rows);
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

/// Draws from the rows of one sequence what each would give alone at its position, and fetches that.
class DraftDrawer {
 public:
  DraftDrawer(ComposedEngine& engine, int most_rows) : stream_{engine.stream()} {
    engine.arena.add(tokens_, DType::i32, {most_rows});
    engine.arena.add(offsets_, DType::i32, {most_rows});
    engine.arena.add(seeds_, DType::i64, {most_rows});
    engine.arena.allocate("the drafts' draws");
    std::vector<int> offsets(most_rows);
    std::iota(offsets.begin(), offsets.end(), 0);
    stream_.copy(offsets_.data, offsets.data(), bytes_of(offsets_));
    stream_.fill(tokens_.data, std::byte{0}, bytes_of(tokens_));
    drawer_.emplace(engine, tokens_);
  }

  void draw(const ConstTensorView& logits, const ops::Draw& how, int first_position) {
    if (std::exchange(seed_, how.seed) != how.seed)
      stream_.copy(seeds_.data, std::vector(seeds_.shape[0], how.seed).data(), bytes_of(seeds_));
    const std::int64_t rows = logits.shape[0];
    drawer_->draw(logits, how, first_position,
                  {.positions = offsets_.slice(0, 0, rows), .seeds = seeds_.slice(0, 0, rows)});
    drawer_->fetch();
  }

  std::span<const int> wait() const { return drawer_->wait(); }

 private:
  const Stream& stream_;
  TensorView tokens_;
  TensorView offsets_;
  TensorView seeds_;
  std::optional<std::int64_t> seed_;
  std::optional<Drawer> drawer_;
};

}  // namespace kjit::models
