#include <algorithm>
#include <cmath>
#include <map>

#include "core/interrupt.hpp"
#include "engine/reference/steps.hpp"
#include "ops/experts/route_experts.hpp"

namespace kjit::models {
namespace {

struct Pick {
  std::size_t token;
  float weight;
};

/// Each expert's tokens, by the op's own reference.
std::map<int, std::vector<Pick>> route(const Moe& step, const Rows& logits, const HostWeights& weights) {
  ops::Inputs inputs{{"logits", {}}};
  for (const Vector& row : logits)
    std::copy_n(row.begin(), step.routing.experts, std::back_inserter(inputs["logits"]));
  if (step.bias) inputs["bias"].assign(weights.at(step.bias).begin(), weights.at(step.bias).end());
  if (step.scales) inputs["scales"].assign(weights.at(step.scales).begin(), weights.at(step.scales).end());
  ops::Outputs routed = ops::Definition<RouteExpertsSpec>::reference(step.routing, inputs);
  std::map<int, std::vector<Pick>> picks;
  for (std::size_t i = 0; i < routed["chosen"].size(); ++i)
    picks[static_cast<int>(routed["chosen"][i].value)].push_back(
        {i / step.routing.top_k, static_cast<float>(routed["weights"][i].value)});
  return picks;
}

}  // namespace

Rows ReferenceSteps::mix_experts(const Moe& step, const Rows& x, const Rows& routed) const {
  const Rows logits = project(step.router, routed);
  Rows y(x.size(), Vector(step.inputs()));
  const auto add = [&](const Vector& output, Pick pick) {
    for (std::size_t i = 0; i < output.size(); ++i) y[pick.token][i] += pick.weight * output[i];
  };
  for (const auto& [chosen, picks] : route(step, logits, weights_)) {
    const int expert = chosen - step.first_expert;
    if (expert < 0 || expert >= step.down->stack) continue;
    check_interrupt();
    Rows own;
    for (const Pick& pick : picks) own.push_back(x[pick.token]);
    own = multiply(step.gate_up, std::move(own), expert);
    for (Vector& row : own) finish(row, step.gate_up_bias, step.gate, step.change, expert);
    own = multiply(step.down, std::move(own), expert);
    for (Vector& row : own) finish(row, step.down_bias, {}, {}, expert);
    for (std::size_t i = 0; i < picks.size(); ++i) add(own[i], picks[i]);
  }
  if (!step.shared) return y;
  const Rows shared = project(step.shared->contract, project(step.shared->expand, x));
  for (std::size_t token = 0; token < x.size(); ++token)
    add(shared[token], {token, step.shared->gated ? 1 / (1 + std::exp(-logits[token].back())) : 1});
  return y;
}

}  // namespace kjit::models
