// A projection is weights of any format, a source of inputs, and a way for the outputs.
#pragma once

#include "bf12_weights.cuh"
#include "packed_weights.cuh"
#include "plain_weights.cuh"
#include "product.cuh"
#include "quantized_sources.cuh"
#include "sources.cuh"

namespace kjit::device::megakernel {

/// Sends the outputs as they are. A projection's matrix may be one of several, from `first_output` on.
template <class Spec>
struct SentOutputs {
  auto prepare(Block& block, const OwnOutputs& own) const {
    return [&block, own](const Array<float, 4>& outputs) {
      if (own.wanted)
        send(four_at(block, Spec::to, own.token, Spec::first_output + own.first), block.phase,
             Four<bf16>::round(outputs));
    };
  }
};

/// Adds the outputs to the hidden state, which is where some phase before left it.
template <class Spec>
struct AddedOutputs {
  auto prepare(Block& block, const OwnOutputs& own) const {
    Packet* place = four_at(block, hidden_channel, own.token, own.first, own.wanted);
    auto mail = ask_for_four(block.phase - Spec::hidden_age, place);
    return [&block, place, mail](const Array<float, 4>& outputs) mutable {
      const Four<bf16> hidden = mail.wait(block.p)[0];
      if (place != nullptr) send(place, block.phase, four_of([&](int e) { return hidden[e] + outputs[e]; }));
    };
  }
};

template <class Spec, class Weights, class Source, class Outputs>
struct Project : Weights, Source, Outputs {
  KJIT_CONSTANT Phase name{Spec::name};

  void load(Block& block) const { load_matrix<Spec, Weights>(block, *this); }

  void work(Block& block) const {
    Product<Spec, Weights, Source>{block, *this, *this}.run(
        [&](const OwnOutputs& own) { return Outputs::prepare(block, own); });
    if constexpr (requires(Outputs own) { own.announce(block); }) Outputs::announce(block);
  }
};

}  // namespace kjit::device::megakernel
