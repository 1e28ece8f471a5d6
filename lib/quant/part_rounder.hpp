// Rounds a model's weights where they lie on the GPU, and gives them to its writer.
#pragma once

#include "quant/model_writer.hpp"
#include "quant/rounder.hpp"

namespace kjit::quant {

struct PartRounder {
  /// `weight` has the parts' rows, which all read the inputs that `gram` has seen. Of several ranks, the
  /// first rounds, and the others get its weights.
  void round(const TensorView& weight, std::span<const models::Source::Part> parts,
             const GramAccumulator& gram, const Pull& pull = {}) const;

  // Each rank has seen some of the tokens, and these make it as if it had seen them all.
  void add_other_ranks(GramAccumulator& gram) const;
  void add_other_ranks(const TensorView& sums) const;
  std::int64_t total_over_ranks(std::int64_t own) const;

  const Compiler& compiler;
  const Solver& solver;
  const Stream& stream;
  ModelWriter& writer;
  const std::optional<Ranks>& ranks;
};

}  // namespace kjit::quant
