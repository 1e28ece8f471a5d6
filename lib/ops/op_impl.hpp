// The members of Op, for each op's source file to instantiate.
#pragma once

#include <optional>

#include <kjit/ops/op.hpp>

#include "core/log.hpp"
#include "ops/op_state.hpp"
#include "ops/program_of.hpp"
#include "ops/spec_json.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit {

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
  if (target.context) {
    for (const std::string_view name : ops::kernel_names<Spec>(state.plan))
      state.kernels.push_back(module.kernel(name));
    if constexpr (requires { &Definition::fit_to_gpu; }) Definition::fit_to_gpu(state.plan, state.kernels);
    state.pool = Context{target.context->device().ordinal}.pool();
  }
  return Op{std::make_shared<const detail::OpState<Spec>>(std::move(state))};
}

template <class Spec>
void Op<Spec>::execute(const Stream& stream, const Args& args) const {
  auto call = state_->bind(args, &stream);
  ops::Queue queue = state_->queue(stream);
  call.enqueue(queue);
}

template <class Spec>
std::size_t Op<Spec>::workspace_bytes([[maybe_unused]] const Args& args) const {
  if constexpr (requires { args.workspace; }) {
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

/// Ends an op's source file, outside any namespace.
#define KJIT_INSTANTIATE_OP(Spec)      \
  template class kjit::Op<kjit::Spec>; \
  template std::string kjit::to_json(const kjit::Spec&)
