// One sequence in a cache of its own, and the ways to take it further.
#pragma once

#include <kjit/models/decoder.hpp>

#include "models/engines/drawer.hpp"
#include "models/model_state.hpp"

namespace kjit::models {

class Speculation;

/// A DecoderOptions, checked and filled in.
struct DecoderSettings {
  DecoderSettings(const ModelConfig& config, const DecoderOptions& options, bool on_gpu);

  /// A size for each width of the megakernel that it needs.
  std::vector<int> pass_sizes() const;

  CacheOptions cache;
  DecoderEngine engine;
  int drafts;
};

/// What came of checking drafts.
struct Checked {
  int accepted;
  std::optional<int> next;  // the token that is drawn after them, unless the hearer stopped it
};

}  // namespace kjit::models

namespace kjit::detail {

struct DecoderState {
  DecoderState(const Model& model, const models::DecoderSettings& its_settings);
  ~DecoderState();

  int position() const { return cache.ledger.length(sequence); }
  std::span<const int> context() const { return cache.ledger.tokens(sequence); }

  void require_room(std::int64_t tokens) const;
  void require_room(std::int64_t prompt, int max_tokens) const;

  /// Throws if a step is known to have gone wrong since the last reset.
  void require_sound() const;

  void use_engine(DecoderEngine wanted);
  void reset();

  /// Appends tokens. It is `engine` that takes a step, if that is what they are.
  void feed(std::span<const int> tokens, bool as_step);
  std::string trace(int token);

  /// Waits for the next token. Throws if none is possible.
  int draw(const ops::Draw& how);

  /// Does at least the run's first token.
  void draw_and_step(const ops::Draw& how, models::Run run);

  /// One pass for a token and the drafts after it. It keeps those drafts that would have been drawn.
  models::Checked check(std::span<const int> tokens, const ops::Draw& how,
                        const std::function<bool(int)>& hear);

  /// Runs `work`, and then forgets the few steps that it took.
  void try_out(const std::function<void()>& work);

  const models::DecoderSettings settings;
  CacheState cache;
  const models::ModelConfig& config = cache.model->config;
  SequenceId sequence = cache.ledger.add();
  DecoderEngine engine = DecoderEngine::reference;
  bool checks_drafts = false;  // the engine can
  std::unique_ptr<models::Speculation> speculation;
  std::uint64_t changes = 0;

 private:
  /// Before any call that changes the context.
  void begin_change();

  /// For steps that do not go through the cache's `forward`.
  models::Pass open_step(int tokens = 1);

  /// Says whether a token was possible.
  bool compose(const models::Pass& step, const models::Run& run);

  int own_slot() const { return cache.ledger.slot(sequence); }
  int first_spare_slot() const { return cache.layout.sequences; }

  std::optional<models::Drawer> drawer_;
  std::optional<models::DraftDrawer> draft_drawer_;
  std::optional<int> state_slot_;  // that has the recurrent state, if drafts were taken back
  bool lost_ = false;
};

}  // namespace kjit::detail
