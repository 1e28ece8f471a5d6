// The members of Op, for each op's source file to instantiate.
#pragma once

#include <optional>

#include <kjit/ops/op.hpp>

#include "core/log.hpp"
#include "ops/spec_json.hpp"
#include "runtime/compiler_state.hpp"
#include "runtime/kernel_state.hpp"
#include "runtime/resource.hpp"

namespace kjit {

template <class Spec>
struct detail::OpState {
  typename ops::Definition<Spec>::Plan plan;
  Binary binary;

  // Empty when compiled for a target alone.
  std::optional<Kernel> kernel{};
  std::optional<Kernel> merge_kernel{};
  std::optional<Pool> pool{};

  auto bind(const typename Spec::Args& args, const Stream* stream) const {
    using Definition = ops::Definition<Spec>;
    if (!kernel) {
      fail<Unavailable>("{} was compiled for a target alone; to run it, give the Compiler a Context",
                        Definition::name);
    }
    const ContextState& context = *state_of(*kernel).context;
    if (stream != nullptr) context.require_same(*state_of(*stream).context, "op");
    return blaming(Definition::name, [&] { return Definition::bind(plan, args, context.device()); });
  }
};

namespace ops {

template <class Spec>
auto choose_plan(const detail::CompilerState& target, Spec spec) {
  using Self = Definition<Spec>;
  auto plan = blaming(Self::name, [&] { return Self::plan(spec, target.arch); });
  if (!target.has_tuning() || !tuning_to_json<Spec>(spec.tuning).object().empty()) return plan;
  const std::optional<Json> stored = target.tuning_for(spec_id(plan.spec));
  if (!stored) return plan;
  try {
    spec.tuning = tuning_from_json<Spec>(*stored);
    return Self::plan(spec, target.arch);
  } catch (const InvalidArgument& error) {
    log::warn("{}: the stored tuning {} is not used: {}", Self::name, stored->dump(), error.what());
    return plan;
  }
}

}  // namespace ops

template <class Spec, class>
std::string to_json(const Spec& spec) {
  return ops::spec_to_json(spec).dump();
}

template <class Spec>
Op<Spec> Op<Spec>::compile(const Compiler& compiler, const Spec& spec) {
  using Definition = ops::Definition<Spec>;
  detail::CompilerState& target = state_of(compiler);
  auto plan = ops::choose_plan(target, spec);
  if (target.recorder) target.recorder->add(ops::spec_to_json(spec));
  const Module module = target.compile(Definition::program(plan), ops::spec_to_json(plan.spec).dump());

  detail::OpState<Spec> state{std::move(plan), module.binary()};
  if (target.context) state.kernel = module.kernel(Definition::name);
  if constexpr (ops::Splits<Spec>) {
    if (target.context) state.merge_kernel = module.kernel(Definition::merge_kernel);
    if (target.context) state.pool = Context{target.context->device().ordinal}.pool();
  }
  return Op{std::make_shared<const detail::OpState<Spec>>(std::move(state))};
}

template <class Spec>
void Op<Spec>::execute(const Stream& stream, const Args& args) const {
  auto launch = state_->bind(args, &stream);
  if constexpr (ops::Splits<Spec>) {
    Buffer<std::byte> pooled;  // freed in the stream's order, so after both kernels
    if (!args.workspace && launch.merge_config.grid.count() > 0) {
      if (state_of(stream).capturing())
        fail("{}: workspace is missing, and a capture cannot take one from the pool",
             ops::Definition<Spec>::name);
      pooled = state_->pool->template allocate<std::byte>(stream, launch.workspace_bytes);
      launch.params.workspace = pooled.data();
    }
    state_->kernel->launch(stream, launch.config, launch.params);
    state_->merge_kernel->launch(stream, launch.merge_config, launch.params);
  } else {
    state_->kernel->launch(stream, launch.config, launch.params);
  }
}

template <class Spec>
std::size_t Op<Spec>::workspace_bytes([[maybe_unused]] const Args& args) const {
  if constexpr (ops::Splits<Spec>) {
    Args without = args;
    without.workspace = {};
    return state_->bind(without, nullptr).workspace_bytes;
  } else {
    return 0;
  }
}

template <class Spec>
const Spec& Op<Spec>::spec() const noexcept {
  return state_->plan.spec;
}

template <class Spec>
const Binary& Op<Spec>::binary() const noexcept {
  return state_->binary;
}

}  // namespace kjit
