// Inputs that are too many for every block to gather go through global memory, in the form that workers
// multiply.
#pragma once

#include "team.cuh"
#include "tiles.cuh"

namespace kjit::device::megakernel {

/// Whole slices, with zeros past the end.
template <class Spec>
KJIT_CONSTANT int padded_inputs = round_up(Spec::inputs, slice_inputs);

template <class Spec, class Source, class Team>
void gather_padded(const Source& source, const Team& team, bf16* inputs) {
  const int padding = Spec::inputs + 4 * team.thread;
  if (padding < padded_inputs<Spec>) *reinterpret_cast<Four<bf16>*>(inputs + padding) = {};
  source.gather(team, InputRow<Spec::magnified>{inputs});
}

/// A thread of a quad loads 16 bytes of each run. For packed weights, those are every fourth pair of it. This
/// leads from a pair's number to its place, and back.
template <bool Packed>
constexpr u32 published_place(u32 pair) {
  return Packed ? pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4 : pair;
}

// Where a projection finds its inputs. Each has a `row` for a token, and an `await` for all of them.

/// By `Publish`, in the same phase.
template <class Spec>
struct Published {
  static u32* row(const Block& block, int token) {
    return reinterpret_cast<u32*>(block.p.channels[published_channel]) +
           (Spec::form * Config::width + token) * (padded_inputs<Spec> / 2);
  }

  static Packet* flags(const Block& block) {
    return block.p.channels[token_flags_channel] + Spec::form * max_tokens;
  }
  static void await(const Block& block) {
    await_flags(block, flags(block), block.token_count(), block.phase);
  }
};

/// By the phase before, with `PublishedOutputs`.
template <class Spec>
struct HandedOver {
  static u32* row(const Block& block, int token) {
    return reinterpret_cast<u32*>(block.p.channels[handed_channel]) + token * (Spec::inputs / 2);
  }

  static void await(const Block& block) {
    await_flags(block, block.p.channels[block_flags_channel], Spec::senders, block.phase - 1);
  }
};

/// One block gathers each token's inputs.
template <class Spec, class Source>
struct Publish : Source {
  KJIT_CONSTANT Phase name{Spec::name};

  void load(Block& /*block*/) const {}

  /// The last blocks are served first, since they have the fewest weights.
  void work(Block& block) const {
    auto& inputs = block.scratch<bf16[Spec::input_pitch]>();
    constexpr int taken = Spec::form * Config::width % Config::blocks;
#pragma unroll 1
    for (int token = (2U * Config::blocks - 1 - taken - block_index()) % Config::blocks;
         token < block.token_count(); token += Config::blocks) {
      gather_padded<Spec>(static_cast<const Source&>(*this), Team<worker_threads>{block, token, true},
                          inputs);
      sync_workers();
      store(reinterpret_cast<const u32*>(inputs), Published<Spec>::row(block, token));
      raise_flag(block, Published<Spec>::flags(block) + token);
    }
  }

 private:
  static void store(const u32* pairs, u32* row) {
#pragma unroll 2
    for (u32 first = 4 * fresh_thread(); first < padded_inputs<Spec> / 2; first += 4 * worker_threads) {
      const auto pair = [&](int i) { return pairs[published_place<Spec::packed>(first + i)]; };
      store_whole(reinterpret_cast<bf16*>(row + first), Chunk<bf16>{pair(0), pair(1), pair(2), pair(3)});
    }
  }
};

/// Outputs that need nothing more done are published by the blocks that make them, which spares an exchange.
template <class Spec>
struct PublishedOutputs {
  auto prepare(Block& block, const OwnOutputs& own) const {
    return [&block, own](const Array<float, 4>& outputs) {
      u32* row = reinterpret_cast<u32*>(block.p.channels[handed_channel]) + own.token * (Spec::outputs / 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (own.wanted)
          row[published_place<Spec::next_packed>(own.first / 2 + i)] =
              as_input<Spec::next_magnified>(pack_pair<bf16>(outputs[2 * i], outputs[2 * i + 1]));
      }
    };
  }

  void announce(const Block& block) const {
    raise_flag(block, block.p.channels[block_flags_channel] + block_index());
  }
};

}  // namespace kjit::device::megakernel
