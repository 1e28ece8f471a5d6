#include "engine/megakernel/expert_block.hpp"

#include <set>

#include "core/fail.hpp"

namespace kjit::models {

ExpertBlock ExpertBlock::of(const Layer& layer) {
  const auto found = std::ranges::find_if(layer, [](const Step& step) { return step.as<Moe>() != nullptr; });
  if (found == layer.end()) return {};
  const Step& own = *found;
  std::set<const Step*> met{&own};
  const auto require = [](bool holds) {
    if (!holds) fail<Unavailable>("it does not take experts that are wired as these are");
  };
  const auto meet = [&](const Step* step) -> const Step& {
    require(step != nullptr);
    return **met.insert(step).first;
  };
  const auto before = [&](const Step& step) -> const Step& { return meet(writer_of(layer, step.input)); };
  const auto norm_of_hidden = [&](const Step& step) {
    require(step.as<Norm>() != nullptr && step.input == Value::hidden);
    return step.as<Norm>();
  };

  ExpertBlock block;
  block.into = before(own).as<Projection>();
  block.experts_norm = norm_of_hidden(block.into != nullptr ? before(before(own)) : before(own));
  block.router_norm = own.side ? norm_of_hidden(meet(writer_of(layer, *own.side))) : block.experts_norm;
  block.mlp_norm = block.experts_norm;
  if (const auto& shared = own.as<Moe>()->shared) {
    block.expand = &shared->expand;
    block.contract = &shared->contract;
  }
  if (!own.adds()) {
    const Step& next = meet(reader_of(layer, own.output));
    require(block.expand == nullptr && &next != &layer.back());
    const Step& end = meet(&next + 1);
    block.out_of = next.as<Projection>();
    if (block.out_of == nullptr) block.branch_norms = {before(end).as<Norm>(), next.as<Norm>()};
    const Step& contract = block.out_of != nullptr ? end : before(before(end));
    block.post_norm = end.as<Norm>();
    block.contract = contract.as<Projection>();
    block.expand = before(contract).as<Projection>();
    block.mlp_norm = norm_of_hidden(before(before(contract)));
    require(end.adds() && block.expand != nullptr && block.contract != nullptr &&
            (block.out_of != nullptr
                 ? next.adds()
                 : block.post_norm != nullptr && end.side == next.output &&
                       block.branch_norms[0] != nullptr && block.branch_norms[1] != nullptr));
  }
  block.first = *met.begin();
  block.last = *met.rbegin();
  require(block.last - block.first + 1 == std::ssize(met) &&
          (block.into == nullptr) == (block.out_of == nullptr));
  return block;
}

}  // namespace kjit::models
