// Runs passes of a few tokens with the megakernel.
#pragma once

#include <future>

#include "engine/device_buffers.hpp"
#include "engine/megakernel/instance.hpp"

namespace kjit::models {

/// Tokens to step through, one after the other. All but the first are chosen greedily.
struct Run {
  int most;
  std::span<const int> end_tokens;

  /// Is called with each token once its step is under way, and says whether another may follow.
  std::function<bool(int token)> emit;

  /// Unless this is set, `emit` says no to an end token alone, so an engine need not wait for it.
  bool may_interrupt;
};

/// Than the composed engine, for a pass that both can serve. It goes by sizes alone, so that runs repeat.
bool megakernel_is_faster(const ModelConfig& config, int tokens);

/// The size of pass whose kernel serves this one. That for a lone token may take no shift.
inline int megakernel_size(const ModelConfig& config, const Pass& pass) {
  return pass.tokens == 1 && pass.pieces[0].slack > 0 && !always_shifts(config) ? 3 : pass.tokens;
}

/// A step's spans, [phases, blocks], with a track for each block. A phase's waits lie inside it.
std::string chrome_trace(std::span<const device::megakernel::Span> spans, int blocks);

class MegakernelEngine final : public Engine {
 public:
  MegakernelEngine(DeviceBuffers& buffers, int max_blocks);
  MegakernelEngine(const MegakernelEngine&) = delete;
  MegakernelEngine& operator=(const MegakernelEngine&) = delete;

  /// Compiles for passes of these sizes on other threads, so that `refusal` finds the kernels in memory.
  /// Errors are left to that.
  static std::future<void> compile_ahead(const Compiler& compiler, const ModelConfig& config,
                                         const CacheLayout& layout, int max_blocks, std::vector<int> sizes);

  /// Why it cannot serve a pass of so many tokens, up to 16, or nothing. It compiles when it is first asked.
  const std::optional<std::string>& refusal(int tokens, Reach reach);

  // Each takes a whole batch that it can serve.
  void run(const Pass& pass) override;
  std::string trace(const Pass& pass);

  /// Starts from a drawn token, and says whether there was one. It may end early. The buffers can complete
  /// the logits of the latest token that it has emitted.
  bool generate(const Pass& pass, const Run& run);

  /// Whether no block has given up since the last `mend`.
  bool is_sound() const;
  void mend();

 private:
  using Params = device::megakernel::Params;

  /// It has one of the two.
  struct Attempt {
    std::unique_ptr<MegakernelInstance> instance;
    std::optional<std::string> refusal;
  };

  const Attempt& attempt(int tokens, Reach reach, bool traced = false);
  const MegakernelInstance& instance_for(const Pass& pass) {
    return *attempt(megakernel_size(buffers_.config, pass), pass.reach).instance;
  }

  /// Clears every packet, when the 32 bits of phase numbers run out. It waits for the GPU.
  void restart_phases();

  void upload_page_tables(const Pass& pass);

  /// For a launch of up to `steps`, with phase numbers that no packet in the channels has.
  Params next_launch(const Pass& pass, int steps);

  /// Waits for the token of a launch's step, or for the launch to end without it.
  std::optional<int> await_token(const Params& params, int step) const;

  DeviceBuffers& buffers_;
  const Context& context_ = buffers_.arena.context;
  const Stream& stream_ = buffers_.arena.stream;
  int blocks_;
  std::map<std::pair<int, int>, std::vector<int>> uploaded_pages_;  // by a pass's sequence and the group
  TensorView page_tables_;
  TensorView gave_up_;
  std::uint32_t last_phase_ = 1;

  // What the last launch that ended itself managed. One that is planned so short ends no later, and the next
  // can be queued while it runs.
  int steps_in_time_ = page_tokens;
  PinnedBuffer<device::megakernel::Mailbox> mailbox_{context_, 1};
  PinnedBuffer<int> spoilt_{context_, 1};
  // Last, since they wait for the launches that use all of these.
  Arena arena_{context_, stream_};
  std::map<MegakernelShape, Attempt> attempts_;
};

}  // namespace kjit::models
