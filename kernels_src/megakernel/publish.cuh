// Inputs that are too many for every block to gather go through global memory, in the form that workers
// multiply.
#pragma once

#include "team.cuh"
#include "tiles.cuh"

namespace kjit::device::megakernel {

/// Whole slices, with zeros past the end.
template <class Spec>
KJIT_CONSTANT int padded_inputs = round_up(Spec::inputs, slice_inputs);

template <class Spec, class Team>
void pad(const Team& team, bf16* inputs) {
  const int padding = Spec::inputs + 4 * team.thread;
  if (padding < padded_inputs<Spec>) InputRow<true>{inputs}.store(padding, {});
}

template <class Spec, class Source, class Team>
void gather_padded(const Source& source, const Team& team, bf16* inputs) {
  pad<Spec>(team, inputs);
  source.gather(team, InputRow<true, Spec::magnified>{inputs});
}

// Where a projection finds its inputs. Each has a `row` for a token, and an `await` for all of them.

/// By `Publish`, in the same phase.
template <class Spec>
struct Published {
  static bf16* row(const Block& block, int token) {
    return reinterpret_cast<bf16*>(block.p.channels[published_channel]) + Spec::first_published +
           token * padded_inputs<Spec>;
  }

  static Packet* flags(const Block& block) {
    return block.p.channels[token_flags_channel] + Spec::form * max_tokens;
  }
  static void await(const Block& block) {
    await_flags(block, flags(block), block.token_count(), block.phase);
  }
};

inline bf16* handed_row(const Block& block, int token, int inputs) {
  return reinterpret_cast<bf16*>(block.p.channels[handed_channel]) + token * inputs;
}

/// By the phase before, with `PublishedOutputs`.
template <class Spec>
struct HandedOver {
  static bf16* row(const Block& block, int token) { return handed_row(block, token, Spec::inputs); }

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
      copy(inputs, Published<Spec>::row(block, token));
      raise_flag(block, Published<Spec>::flags(block) + token);
    }
  }

 private:
  static void copy(const bf16* from, bf16* to) {
    constexpr int size = Chunk<bf16>::size;
#pragma unroll 2
    for (u32 first = size * fresh_thread(); first < padded_inputs<Spec>; first += size * worker_threads)
      store_whole(to + first, *reinterpret_cast<const Chunk<bf16>*>(from + first));
  }
};

/// Outputs that need nothing more done are published by the blocks that make them, which spares an exchange.
template <class Spec>
struct PublishedOutputs {
  auto prepare(Block& block, const OwnOutputs& own) const {
    return [&block, own](const Array<float, 4>& outputs) {
      const InputRow<true, Spec::next_magnified> row{handed_row(block, own.token, Spec::outputs)};
      if (own.wanted) row.store(own.first, Four<bf16>::round(outputs));
    };
  }

  void announce(const Block& block) const {
    raise_flag(block, block.p.channels[block_flags_channel] + block_index());
  }
};

}  // namespace kjit::device::megakernel
