#pragma once

#include <span>
#include <vector>

#include "ops/tokens/sample.hpp"

namespace kjit::models {

/// Guesses how a context goes on. The context only grows, until a `reset`.
class Drafter {
 public:
  virtual ~Drafter() = default;

  /// Whether it is worth waiting for the next token, to ask for drafts.
  virtual bool is_hopeful(std::span<const int> context) = 0;

  /// Up to `most` tokens to follow `next`, which will be appended to the context.
  virtual std::vector<int> propose(std::span<const int> context, int next, int most,
                                   const ops::Draw& how) = 0;

  /// What one draft takes to make, in the checking model's steps.
  virtual double cost() const = 0;

  virtual void reset() = 0;
};

}  // namespace kjit::models
