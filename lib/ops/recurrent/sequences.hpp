// The sequences and the slots of state that the recurrent ops share: in a call, and in a reference.
#pragma once

#include "kernels_src/recurrent/sequences.h"
#include "ops/problem.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

inline constexpr int max_recurrent_batch = 65535;

inline std::vector<Sizes> recurrent_bench_sizes() {
  return {{{"tokens", 1}, {"batch", 0}}, {{"tokens", 520}, {"batch", 0}}, {{"tokens", 8192}, {"batch", 0}}};
}

struct SequenceArgs {
  static SequenceArgs of(const auto& args) {
    return {args.state, args.offsets, args.slots, args.keep, args.snapshots};
  }

  const TensorView& state;
  const ConstTensorView& offsets;
  const ConstTensorView& slots;
  const ConstTensorView& keep;
  const ConstTensorView& snapshots;
};

/// `check` has the state's dtype, and `slot` is the shape of one sequence's state.
device::RecurrentBatch bind_sequences(TensorChecker check, const SequenceArgs& args, int tokens,
                                      const Dims& slot);

/// Adds the state, given for one sequence, and what describes the sequences. Gives the count of tokens.
/// `with_options` makes a batch ragged, with an empty sequence, padding and NaN in the slots that none has.
std::int64_t add_sequences(Problem& problem, const Sizes& sizes, bool with_options, Operand state);

/// Those that the inputs describe.
std::vector<device::RecurrentSequence> sequences_in(const Inputs& inputs, std::size_t tokens);

/// The slot that gets the state after one of a sequence's tokens, or -1.
int slot_after(const Inputs& inputs, const device::RecurrentSequence& sequence, std::int64_t token);

}  // namespace kjit::ops
