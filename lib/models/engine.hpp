#pragma once

#include <memory>

#include <kjit/runtime/compiler.hpp>

#include "models/checkpoint.hpp"
#include "ops/sample.hpp"

namespace kjit::models {

/// What runs a model for a Decoder, which has checked the tokens and the room. `position` is the first
/// token's.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual void reset() = 0;

  /// At most a chunk. Logits are wanted of a prompt's `last` one alone.
  virtual void prefill(std::span<const int> tokens, int position, bool last) = 0;

  virtual void step(int token, int position) = 0;

  /// Chooses a token from the logits, and starts its step.
  virtual int draw_and_step(const ops::Draw& draw, int position) = 0;

  virtual std::vector<float> logits() const = 0;
};

struct Capacity {
  int context;
  int chunk;
};

/// In bf16, from separate ops.
std::unique_ptr<Engine> composed_engine(const Compiler& compiler, const Checkpoint& checkpoint,
                                        Capacity capacity);

/// In f32 on the CPU.
std::unique_ptr<Engine> reference_engine(const Checkpoint& checkpoint);

}  // namespace kjit::models
