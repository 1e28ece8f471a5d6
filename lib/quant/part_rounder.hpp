// Rounds a model's weights where they lie on the GPU, and gives them to its writer.
#pragma once

#include "quant/model_writer.hpp"
#include "quant/rounder.hpp"

namespace kjit::quant {

struct PartRounder {
  /// `weight` has the parts' rows, which all read the inputs that `gram` has seen.
  void round(const TensorView& weight, std::span<const models::Source::Part> parts,
             const GramAccumulator& gram, const Pull& pull = {}) const;

  const Compiler& compiler;
  const Solver& solver;
  const Stream& stream;
  ModelWriter& writer;
};

}  // namespace kjit::quant
