// What a mixture of experts adds to projections: a router's way out, the choice, and the experts' ways out.
#pragma once

#include "projection.cuh"

namespace kjit::device::megakernel {

/// The packets of two logits.
inline Packet* logits_at(const Block& block, int token, int first, bool wanted = true) {
  return four_at(block, routed_channel, token, 2 * first, wanted);
}

template <class Spec>
struct SentLogits {
  auto prepare(Block& block, const OwnOutputs& own) const {
    return [&block, own](const Array<float, 4>& logits) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        if (own.wanted)
          send(logits_at(block, own.token, Spec::first_output + own.first + i), block.phase,
               float2{logits[i], logits[i + 1]});
      }
    };
  }
};

/// Each block that has a share of the experts chooses for itself, and its loaders wait for that. Others could
/// fall so far behind that the logits were gone.
template <class Spec>
struct Choose : ChoiceOperands {
  KJIT_CONSTANT Phase name{Spec::name};

  void load(Block& block) const {
    constexpr int piece = Spec::early_bytes / loaders / 16 * 16;
    if (piece > 0 && next_weights != nullptr && block_index() < Spec::early_blocks && elected())
      prefetch_bytes(next_weights + i64{block_index()} * Spec::early_pitch + block.warp % loaders * piece,
                     piece);
    __syncwarp();
    if (block_index() < Spec::takers) meet(block);
  }

  /// The picks of the layer before are free: the workers have taken every stage that was loaded by them.
  void work(Block& block) const {
    if (block_index() >= Spec::takers) return;
#pragma unroll 1
    for (int token = block.warp; token < block.token_count(); token += workers) {
      const typename Own::Terms terms{bias, scales};
      const auto pairs = receive<float2, run / 2>(block.p, block.phase - 1, [&](int i) {
        return logits_at(block, token, Own::expert_of(2 * i), Own::exists(2 * i));
      });
      __syncwarp();
      const Pick pick = Own::choose(__builtin_bit_cast(typename Own::Floats, pairs), terms);
      if (lane_index() < Spec::top_k) block.shared.picks[token][lane_index()] = pick;
    }
    meet(block);
  }

 private:
  KJIT_CONSTANT int run = round_up(ceil_div(Spec::experts, warp_size), 2);
  using Own = Router<Spec, run>;

  /// Not at a named barrier, since PTX wants a whole block to reach one at the same instruction.
  static void meet(Block& block) {
    block.experts_chosen().arrive();
    block.experts_chosen().wait(block.choices++ % 2);
  }
};

/// An expert's weight goes on its inner values, so that the second layer is one plain sum.
template <class Spec, class Outputs>
struct Weighted : Outputs {
  auto prepare(Block& block, const OwnOutputs& own) const {
    const float weight =
        own.wanted ? block.shared.picks[own.token][own.first / Spec::matrix_outputs].weight : 0;
    return [weight, pass_on = Outputs::prepare(block, own)](const Array<float, 4>& outputs) {
      pass_on({weight * outputs[0], weight * outputs[1], weight * outputs[2], weight * outputs[3]});
    };
  }
};

/// Adds a shared expert's outputs to the hidden state too.
template <class Spec>
struct AddedWithShared {
  auto prepare(Block& block, const OwnOutputs& own) const {
    float share = 1;
    if constexpr (Spec::shared_gated) {
      const float2 pair = receive<float2, 1>(block.p, block.phase - 2, [&](int /*i*/) {
        return logits_at(block, own.token, Spec::experts / 2 * 2, own.wanted);
      })[0];
      share = sigmoid(Spec::experts % 2 == 0 ? pair.x : pair.y);
    }
    auto mail = ask_for_four(block.phase - Spec::shared_age,
                             four_at(block, shared_channel, own.token, own.first, own.wanted));
    return [&block, share, mail,
            add = AddedOutputs<Spec>{}.prepare(block, own)](Array<float, 4> outputs) mutable {
      const Four<bf16> shared = mail.wait(block.p)[0];
#pragma unroll
      for (int e = 0; e < 4; ++e) outputs[e] = fmaf(share, shared[e], outputs[e]);
      add(outputs);
    };
  }
};

}  // namespace kjit::device::megakernel
