// One sequence in a loop of its own, which its caller's thread runs.
#pragma once

#include "generate/loop.hpp"

namespace kjit::detail {

struct DecoderState {
  DecoderState(const Model& model, const DecoderOptions& options)
      : settings{models::Settings::of_decoder(models::config_of(model), options,
                                              state_of(model).on_gpu.has_value())},
        loop{model, settings} {
    cache.runner.remedy = "reset the decoder";
  }

  DecoderEngine engine() const { return *cache.usual_engine; }
  int position() const { return task ? emitted : blocks.length(sequence); }

  void require_room(std::int64_t tokens) const;

  /// Throws if a step is known to have gone wrong since the last reset.
  void require_sound() const;

  /// Before any call that changes the context: takes back what the loop has done and `on_token` has not been
  /// given.
  void settle();

  /// Appends tokens. It is `engine` that takes a step, if that is what they are.
  void feed(std::span<const int> tokens, bool as_step);

  /// A prepared pass of one token, for the megakernel's own ways to run one.
  models::Pass open_step(const int& token);

  models::Settings settings;
  models::Loop loop;
  CacheState& cache = loop.cache;
  models::BlockManager& blocks = cache.blocks;
  const SequenceId sequence = blocks.add();

  std::shared_ptr<models::Task> task;  // while it is in the loop,
  int emitted = 0;                     // which may be ahead of this position
  std::uint64_t changes = 0;
  bool lost = false;
  std::vector<TokenLogProbs> log_probs;
};

/// Runs a task whose prompt is the decoder's context.
std::vector<int> generate(DecoderState& decoder, std::shared_ptr<models::Task> task,
                          const std::function<bool(int)>& on_token);

}  // namespace kjit::detail
