// Takes the steps of a cache's only sequence with the megakernel, in the composed engine's memory.
#pragma once

#include <future>

#include "models/engines/composed_engine.hpp"
#include "models/engines/megakernel_plan.hpp"

namespace kjit::models {

/// Tokens to step through, one after the other. All but the first are chosen greedily.
struct Run {
  int most;
  std::span<const int> end_tokens;

  /// Hears of each token once its step is under way, and says whether another may follow.
  std::function<bool(int token)> hear;

  /// Unless this is set, `hear` says no to an end token alone, so an engine need not wait for it.
  bool may_interrupt;
};

class MegakernelEngine {
 public:
  /// Throws Unavailable if it cannot serve. `host` must outlive it.
  MegakernelEngine(ComposedEngine& host, int max_blocks);
  MegakernelEngine(const MegakernelEngine&) = delete;
  MegakernelEngine& operator=(const MegakernelEngine&) = delete;

  /// Compiles on another thread, so that the constructor finds the kernels in memory. Errors are left to
  /// that.
  static std::future<void> compile_ahead(const Compiler& compiler, const ModelConfig& config, int max_context,
                                         int max_blocks);

  // Each takes the pass of the ledger's `open_step`.
  void step(const Pass& pass, int token);
  std::string trace_step(const Pass& pass, int token);

  /// Starts from the host engine's next token, and says whether there was one. It may end early.
  bool run(const Pass& pass, const Run& run);

  /// Throws if a block has given up since the last `mend`.
  void require_sound() const;
  void mend();

 private:
  using Params = device::megakernel::Params;

  /// For one reach.
  struct Variant {
    MegakernelPlan plan;
    Kernel kernel;
    TensorView phases{};
  };

  /// Clears every packet, at the start and when the 32 bits of phase numbers run out. It waits for the GPU.
  void restart_phases();

  void upload_page_tables(const Piece& piece);

  /// For a launch of up to `steps`, with phase numbers that no packet in the channels has.
  Params next_launch(const Pass& pass, int token, int steps);
  void launch(const Pass& pass, const Params& params) const;

  /// Waits for the token of a launch's step, or for the launch to end without it.
  std::optional<int> await_token(const Params& params, int step) const;

  ComposedEngine& host_;
  const Context& context_ = host_.arena.context;
  const Stream& stream_ = host_.stream();
  std::map<Reach, Variant> variants_;
  std::vector<std::vector<int>> uploaded_pages_;
  TensorView page_tables_;
  TensorView channels_;
  TensorView gave_up_;
  Params fixed_{};
  std::uint32_t last_phase_ = 0;

  // What the last launch that ended itself managed. One that is planned so short ends no later, and the next
  // can be queued while it runs.
  int steps_in_time_ = page_tokens;
  Event ended_{context_};
  PinnedBuffer<device::megakernel::Mailbox> mailbox_{context_, 1};
  PinnedBuffer<int> spoilt_{context_, 1};
  Arena arena_{context_, stream_};  // last, since it waits for the launches that use all of these
};

}  // namespace kjit::models
