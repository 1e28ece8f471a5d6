// Arithmetic that a step carries: a snippet for the GPU's engines, and the same in C++ for the reference.
#pragma once

#include <functional>
#include <string>

#include <kjit/jit/config.hpp>

#include "ops/matrix/epilogue.hpp"

namespace kjit::models {

/// An expression in `gate` and `up`, or none.
struct Gate {
  static Gate silu();
  static Gate gelu_tanh();
  static Gate clamped_silu();  // gpt-oss's

  explicit operator bool() const { return !snippet.empty(); }

  /// `Config::<name>::apply({}, gate, up)`
  void add_to(Config& config, std::string_view name) const;

  std::string snippet{};
  std::function<float(float gate, float up)> reference{};
};

/// An expression in `value`, for each output of a projection that has no gate, or none.
struct ValueChange {
  static ValueChange times(double factor);
  static ValueChange squared_relu();

  explicit operator bool() const { return !snippet.empty(); }

  /// `Config::Change::apply({}, value)`
  void add_to(Config& config) const;

  std::string snippet{};
  std::function<float(float value)> reference{};
};

/// Gives a layer's spec whichever of them there is.
void set_activation(auto& spec, const Gate& gate, const ValueChange& change) {
  if (gate) ops::set_gate(spec, gate.snippet);
  if (change) spec.epilogue = change.snippet;
}

/// An expression in `score`, for attention's scores or the logits, or none.
struct ScoreChange {
  /// cap * tanh(score / cap), or none for 0.
  static ScoreChange soft_cap(double cap);
  static ScoreChange times(double factor);

  explicit operator bool() const { return !snippet.empty(); }
  float operator()(float score) const { return reference ? reference(score) : score; }

  /// `Config::Score::apply({}, score)`
  Config& add_to(Config& config) const;

  std::string snippet{};
  std::function<float(float score)> reference{};
};

}  // namespace kjit::models
