#pragma once

#include <optional>
#include <vector>

#include <kjit/ops/op.hpp>

#include "core/fail.hpp"
#include "ops/definition.hpp"
#include "ops/queue.hpp"
#include "runtime/kernel_state.hpp"
#include "runtime/resource.hpp"

namespace kjit {

template <class Spec>
struct detail::OpState {
  typename ops::Definition<Spec>::Plan plan;
  Binary binary;

  // Empty when compiled for a target alone.
  std::vector<Kernel> kernels{};
  std::optional<Pool> pool{};

  ops::Queue queue(const Stream& stream) const {
    return {ops::Definition<Spec>::name, stream, kernels, *pool, binary.arch()};
  }

  /// For all of the GPU, or for so many of its multiprocessors.
  auto bind(const typename Spec::Args& args, const Stream* stream, int multiprocessors = 0) const {
    using Definition = ops::Definition<Spec>;
    if (kernels.empty()) {
      fail<Unavailable>("{} was compiled for a target alone; to run it, give the Compiler a Context",
                        Definition::name);
    }
    const ContextState& context = *state_of(kernels[0]).context;
    if (stream != nullptr) context.require_same(*state_of(*stream).context, "op");
    const Device part{.ordinal = context.device().ordinal, .multiprocessors = multiprocessors};
    return blaming(Definition::name, [&] {
      return Definition::bind(plan, args, multiprocessors > 0 ? part : context.device());
    });
  }
};

}  // namespace kjit
