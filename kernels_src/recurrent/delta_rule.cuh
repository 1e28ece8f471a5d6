// The gated delta rule: in chunks on tensor cores for many tokens, and then token by token for what is left.

#include "../common/dependent_launch.cuh"
#include "prepare.cuh"
#include "scan.cuh"
#include "strip.cuh"

namespace kjit::device {

/// A quick look, whose loads do not wait for each other. A step of decoding has no chunk.
inline bool may_have_chunks(const Ragged& ragged) {
  int longest = 0;
#pragma unroll 4
  for (int index = lane_index(); index < ragged.sequences; index += warp_size)
    longest = max(longest, ragged.tokens_of(index).size());
  return __any_sync(all_lanes, chunked_tokens(longest, Config::batch_invariant) > 0);
}

/// Numbers the batch's chunks, and calls `visit(tokens in chunks, slot, first chunk)` in the whole warp for
/// each sequence of which `wanted(index, chunks)` holds.
template <class Wanted, class Visit>
void for_each_chunked(const DeltaRuleParams& p, const Wanted& wanted, const Visit& visit) {
  if (!may_have_chunks(p.batch.ragged)) return;
  int before = 0;
#pragma unroll 1
  for (int first = 0; first < p.batch.ragged.sequences; first += warp_size) {
    const int index = first + lane_index();
    const auto own = index < p.batch.ragged.sequences ? p.batch[index] : RecurrentSequence{};
    const int tokens = chunked_tokens(own.kept, Config::batch_invariant);
    const int end = before + running_sum(ceil_div(tokens, recurrent_chunk));
    const Range chunks{end - ceil_div(tokens, recurrent_chunk), end};
    // Offsets that go backwards can make more chunks than there is room for.
    u32 lanes = __ballot_sync(all_lanes, tokens > 0 && end <= p.most_chunks && wanted(index, chunks));
#pragma unroll 1
    for (; lanes != 0; lanes &= lanes - 1) {
      const auto its = [&](int value) { return __shfl_sync(all_lanes, value, __ffs(lanes) - 1); };
      visit(Range{its(own.tokens.begin), its(own.tokens.begin + tokens)}, its(own.slot), its(chunks.begin));
    }
    before = min(__shfl_sync(all_lanes, end, warp_size - 1), p.most_chunks);
  }
}

/// A warp's strip of one sequence's state (blockIdx.y), and the tokens that are left after the chunks.
class LastSteps {
 public:
  explicit LastSteps(const DeltaRuleParams& p) : p_{p} {}

  /// Of the first strip of the block.
  float* corner(int slot) const {
    return p_.batch.state_row<float>(slot, head_, 0) + column_ - warp_index() * delta_step_columns;
  }
  int head() const { return head_; }

  static int first_token(const RecurrentSequence& sequence) {
    return sequence.tokens.begin + chunked_tokens(sequence.kept, Config::batch_invariant);
  }

  /// Calls `load()` once the first token is on its way, and `store(slot)` whenever the state is to be kept.
  template <class Strip, class Load, class Store>
  void run(const RecurrentSequence& sequence, Strip& strip, const Load& load, const Store& store) const {
    int token = first_token(sequence);
    auto inputs = read<Strip>(token);
    Gates gates = Gates::of(p_, token, head_);
    load();
#pragma unroll 1
    for (;; inputs = read<Strip>(token), gates = Gates::of(p_, token, head_)) {
      const Four<bf16> outputs = strip.step(inputs, gates);
      if (lane_index() < 2)
        reinterpret_cast<Four<bf16>*>(p_.output.row<bf16>(token, head_) + column_)[lane_index()] = outputs;
      const int slot = p_.batch.slot_after(sequence, token);
      if (slot >= 0) store(slot);
      if (++token == sequence.tokens.end) return;
    }
  }

 private:
  template <class Strip>
  typename Strip::Token read(int token) const {
    return {p_.query.row<const bf16>(token, key_head_of<Config>(head_)),
            p_.key.row<const bf16>(token, key_head_of<Config>(head_)),
            p_.value.row<const bf16>(token, head_) + column_};
  }

  const DeltaRuleParams& p_;
  u32 number_ = (blockIdx.x * blockDim.x + threadIdx.x) / warp_size;
  int head_ = number_ / StateStrip<Config>::per_head;
  int column_ = number_ % StateStrip<Config>::per_head * delta_step_columns;
};

/// A few strips do best spread out, one to a block.
extern "C" __global__ void __launch_bounds__(warp_size)
    delta_rule(const __grid_constant__ DeltaRuleParams p) {
  const LastSteps steps{p};
  allow_next_kernel();
  prefetch_into_l2((lane_index() == 0 ? p.a_log : p.dt_bias) + steps.head());
  if (p.batch.is_on_device()) wait_for_previous_kernel();
  const RecurrentSequence sequence = p.batch[blockIdx.y];
  if (steps.first_token(sequence) == sequence.tokens.end) return;
  StateStrip<Config> strip{steps.corner(sequence.slot), p.batch.state.inner_stride};
  strip.prefetch();
  wait_for_previous_kernel();
  strip.load();
  steps.run(
      sequence, strip, [] {},
      [&](int slot) {
        strip.move_to(steps.corner(slot));
        strip.store();
      });
}

extern "C" __global__ void __launch_bounds__(Config::strips* warp_size,
                                             (Config::key_dim <= 128 ? 24 : 12) / Config::strips)
    delta_rule_many(const __grid_constant__ DeltaRuleParams p) {
  const LastSteps steps{p};
  allow_next_kernel();
  wait_for_previous_kernel();
  const RecurrentSequence sequence = p.batch[blockIdx.y];
  if (steps.first_token(sequence) == sequence.tokens.end) return;
  const StripsOfBlock<Config> strips{steps.corner(sequence.slot), p.batch.state.inner_stride};
  auto strip = strips.own();
  strips.start_loading();
  const auto load = [&] {
    strips.finish_loading();
    strip.load();
  };
  steps.run(sequence, strip, load, [&](int slot) {
    strip.store();
    StripsOfBlock<Config>{steps.corner(slot), p.batch.state.inner_stride}.store();
    if (p.batch.snapshots.data != nullptr) __syncthreads();  // before the next one is staged
  });
}

/// A warp for each head of each chunk that there may be.
extern "C" __global__ void __launch_bounds__(warp_size)
    delta_rule_prepare(const __grid_constant__ DeltaRuleParams p) {
  const int chunk = blockIdx.x / Config::value_heads;
  allow_next_kernel();
  wait_for_previous_kernel();
  for_each_chunked(
      p, [&](int /*sequence*/, Range chunks) { return chunks.holds(chunk); },
      [&](Range tokens, int /*slot*/, int first_chunk) {
        tokens.begin += (chunk - first_chunk) * recurrent_chunk;
        ChunkPreparer<Config>::run(p, tokens, blockIdx.x % Config::value_heads, p.chunks[blockIdx.x]);
      });
}

/// A block for each strip. Rows of the grid take the sequences in turn.
extern "C" __global__ void __launch_bounds__(Config::warps* warp_size, 1)
    delta_rule_scan(const __grid_constant__ DeltaRuleParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  for_each_chunked(
      p, [](int sequence, Range /*chunks*/) { return sequence % gridDim.y == blockIdx.y; },
      [&](Range tokens, int slot, int first_chunk) {
        ChunkScan<Config>{p, tokens, slot, first_chunk}.run();
        __syncthreads();
      });
}

}  // namespace kjit::device
