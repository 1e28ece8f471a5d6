#pragma once

#include "support/support.hpp"

namespace kjit::test {

/// Runs `body(rank, sum)` on a thread for each rank, and gives what each threw, or "". A sum fails once any
/// rank has left, or if the ranks' values differ in shape.
std::vector<std::string> on_threads(int count, const std::function<void(int, const Ranks::Sum&)>& body);

std::vector<std::string> on_ranks(int count, const std::function<void(const Ranks&)>& body);

/// Small models of every kind of step, whose sizes 4 ranks divide. A token takes every expert.
std::vector<std::string> divisible_configs();

/// Of a prompt, of two steps of two sequences, and of a batch with both.
std::vector<float> some_logits(const Model& model);

}  // namespace kjit::test
