// Multi-token prediction: a layer like the target's, on its last hidden state and the next token's embedding.

#include "model/drafters/drafter_blueprint.hpp"

namespace kjit::models {

DrafterConfig describe_mtp(const MtpHead& head, const ModelConfig& target, const DrafterTensors& tensors) {
  using enum Gather::From;
  const int width = target.hidden;
  Layer first{{Gather{{{zeros, width}}}, Value::hidden, Value::hidden}};
  const Value both = append(first, Gather{{{table, width, head.embedding_norm, target.lookup.table},
                                           {previous, width, head.state_norm}}});
  first.push_back({head.join, both, Value::hidden});

  DrafterConfig drafter{.taps = {static_cast<int>(target.layers.size()) - 1}};
  drafter.draft = {.vocabulary = target.vocabulary,
                   .hidden = width,
                   .max_positions = target.max_positions,
                   .near_positions = target.near_positions,
                   .layers = {first, head.layer},
                   .head = {head.output_norm, head_like(target, tensors)}};
  drafter.draft.pack(tensors.packing_of);
  Layer states;
  append(states, Gather{{{tap, width, target.head.norm}}});
  make_chain(drafter, states, head.output_norm, tensors);
  return drafter;
}

}  // namespace kjit::models
