#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

namespace kjit {

/// Calls `body(0)` to `body(count - 1)` on up to one thread a core. All calls run, unless the caller is
/// interrupted; if some throw, the
/// exception of the lowest index is rethrown.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& body);

/// `transform` of each input, in order.
template <class Inputs, class Transform>
auto parallel_map(const Inputs& inputs, const Transform& transform) {
  using Result = decltype(transform(inputs[0]));
  std::vector<std::optional<Result>> slots(inputs.size());
  parallel_for(inputs.size(), [&](std::size_t i) { slots[i].emplace(transform(inputs[i])); });

  std::vector<Result> results;
  results.reserve(slots.size());
  for (auto& slot : slots) results.push_back(std::move(*slot));
  return results;
}

}  // namespace kjit
