// Arithmetic that a step carries: a snippet for the GPU's engines, and the same in C++ for the reference.
#pragma once

#include <functional>
#include <string>

#include <kjit/jit/config.hpp>

namespace kjit::models {

/// An expression in `gate` and `up`, or none.
struct Gate {
  static Gate silu();
  static Gate gelu_tanh();

  explicit operator bool() const { return !snippet.empty(); }

  /// `Config::<name>::apply({}, gate, up)`
  void add_to(Config& config, std::string_view name) const;

  std::string snippet{};
  std::function<float(float gate, float up)> reference{};
};

/// An expression in `score`, for attention's scores or the logits, or none.
struct ScoreChange {
  /// cap * tanh(score / cap), or none for 0.
  static ScoreChange soft_cap(double cap);

  explicit operator bool() const { return !snippet.empty(); }
  float operator()(float score) const { return reference ? reference(score) : score; }

  /// `Config::Score::apply({}, score)`
  Config& add_to(Config& config) const;

  std::string snippet{};
  std::function<float(float score)> reference{};
};

}  // namespace kjit::models
