#pragma once

#include <functional>
#include <memory>

#include <kjit/runtime/compiler.hpp>

#include "models/checkpoint.hpp"
#include "ops/tokens/sample.hpp"

namespace kjit::models {

class DeviceModel;

/// Tokens to choose and step through, one after the other.
struct Run {
  ops::Draw draw;
  int most;
  std::span<const int> end_tokens;

  /// Hears of each token once its step is under way, and says whether another may follow.
  std::function<bool(int token)> hear;

  /// Unless this is set, `hear` says no to an end token alone, so an engine need not wait for it.
  bool may_interrupt;
};

inline constexpr std::string_view no_token_message =
    "no token is possible: every logit is NaN or minus infinity, as from a weight that is not finite";

/// What runs a model for a Decoder, which has checked the tokens and the room. `position` is the first
/// token's.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual void reset() = 0;

  /// At most a chunk. Logits are wanted of a prompt's `last` one alone.
  virtual void prefill(std::span<const int> tokens, int position, bool last) = 0;

  virtual void step(int token, int position) = 0;

  /// Does at least the run's first token.
  virtual void draw_and_step(const Run& run, int position) = 0;

  virtual std::vector<float> logits() const = 0;
};

/// An engine that another can share its model with.
class DeviceEngine : public Engine {
 public:
  virtual DeviceModel& model() = 0;

  /// Queues the choice of the model's next `token` from its logits.
  virtual void draw(const ops::Draw& how, int position) = 0;
};

struct Capacity {
  int context;
  int chunk;
};

/// In bf16, from separate ops.
std::unique_ptr<DeviceEngine> composed_engine(const Compiler& compiler, const Checkpoint& checkpoint,
                                              Capacity capacity);

/// In f32 on the CPU.
std::unique_ptr<Engine> reference_engine(const Checkpoint& checkpoint);

}  // namespace kjit::models
