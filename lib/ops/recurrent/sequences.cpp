#include "ops/recurrent/sequences.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"

namespace kjit::ops {
namespace {

Dims with_slots(std::int64_t slots, const Dims& slot) {
  Numbers shape{slots};
  shape.insert(shape.end(), slot.begin(), slot.end());
  return Dims{shape};
}

}  // namespace

device::RecurrentBatch bind_sequences(TensorChecker check, const SequenceArgs& args, int tokens,
                                      const Dims& slot) {
  device::RecurrentBatch batch{check.ragged(args.offsets, tokens, max_recurrent_batch)};
  const int sequences = batch.ragged.sequences;
  batch.keep = check.indices("keep", args.keep, sequences);
  batch.snapshots = check.indices("snapshots", args.snapshots, tokens);
  if (!args.offsets || !args.keep)
    TensorChecker::forbid("snapshots", args.snapshots, "it needs offsets and keep");
  if (!args.offsets) {
    TensorChecker::forbid("slots", args.slots, "there are no offsets");
    batch.state = check.aligned_rows("state", args.state, slot);
    batch.slot_count = 1;
    return batch;
  }
  batch.slots = check.indices("slots", args.slots, sequences);
  batch.slot_count = TensorChecker::count("state", args.state, 0, INT32_MAX);
  batch.state = {check.require("state", args.state, with_slots(batch.slot_count, slot)),
                 args.state.strides[1], args.state.strides[2]};
  check.require_aligned("state");
  batch.slot_stride = args.state.strides[0];
  if (!args.slots && batch.slot_count < sequences)
    fail("state: without slots it needs one for each of {} sequences, got {}", sequences, batch.slot_count);
  return batch;
}

std::int64_t add_sequences(Problem& problem, const Sizes& sizes, bool with_options, Operand state) {
  const std::int64_t batch = std::max<std::int64_t>(batch_of(sizes), 1);
  const Numbers lengths = lengths_for(batch, sizes.at("tokens"), with_options, with_options);
  const Numbers offsets = offsets_for(lengths);
  const DType index = batch % 2 == 0 ? DType::i32 : DType::i64;
  problem.work.bytes += static_cast<double>(batch) * bytes_of({state});
  Numbers keep = lengths;
  if (with_options) {
    for (std::int64_t i = 0; i < batch; ++i) keep[i] -= i % 3 == 2 ? 0 : std::min(keep[i], i + 1);
    problem.operands.push_back({"keep", index, {batch}, listed(keep)});
  }
  if (batch_of(sizes) == 0) {
    problem.operands.push_back(state);
    return offsets.back();
  }

  // The slots run backwards from the last but one, and the second sequence is padding.
  Numbers slots;
  for (std::int64_t i = 0; i < batch; ++i) slots.push_back(with_options && i == 1 ? -1 : batch - i);
  state.generate = [=, each = state.shape.elements()](std::int64_t element, double noise) {
    const std::int64_t sequence = batch - element / each;
    return !with_options || (sequence >= 0 && sequence < batch && sequence != 1)
               ? state.generate(element, noise)
               : NAN;
  };
  state.shape = with_slots(batch + 2, state.shape);
  problem.operands.insert(
      problem.operands.end(),
      {state, {"offsets", index, {batch + 1}, listed(offsets)}, {"slots", index, {batch}, listed(slots)}});
  if (!with_options) return offsets.back();

  // The last sequences that leave tokens over put a state in the two spare slots, and then one in their own.
  Numbers snapshots(offsets.back() + 9, -1);
  Numbers spare{0, batch + 1};
  for (std::int64_t i = batch - 1; i > 1; --i) {
    if (keep[i] == lengths[i]) continue;
    snapshots[offsets[i + 1] - 1] = spare.empty() ? slots[i] : spare.back();
    if (!spare.empty()) spare.pop_back();
  }
  problem.operands.push_back({"snapshots", index, {snapshots.size()}, listed(snapshots)});
  return std::ssize(snapshots);
}

std::vector<device::RecurrentSequence> sequences_in(const Inputs& inputs, std::size_t tokens) {
  const auto entry = [&](const char* name, std::size_t index, std::size_t otherwise) {
    return inputs.contains(name) ? static_cast<int>(inputs.at(name)[index]) : static_cast<int>(otherwise);
  };
  std::vector<device::RecurrentSequence> sequences;
  for (std::size_t i = 0; i < (inputs.contains("offsets") ? inputs.at("offsets").size() - 1 : 1); ++i) {
    const device::Range own{entry("offsets", i, 0), entry("offsets", i + 1, tokens)};
    if (const int slot = entry("slots", i, i); slot >= 0)
      sequences.push_back({own, entry("keep", i, own.size()), slot});
  }
  return sequences;
}

int slot_after(const Inputs& inputs, const device::RecurrentSequence& sequence, std::int64_t token) {
  const std::int64_t last_kept = sequence.tokens.begin + sequence.kept - 1;
  if (token <= last_kept) return token == last_kept ? sequence.slot : -1;
  return inputs.contains("snapshots") ? static_cast<int>(inputs.at("snapshots")[token]) : -1;
}

}  // namespace kjit::ops
