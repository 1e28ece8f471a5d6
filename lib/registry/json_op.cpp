#include <kjit/registry/json_op.hpp>

#include "registry/any_spec.hpp"
#include "registry/named_arguments.hpp"

namespace kjit {
namespace {

registry::NamedArguments sorted(const registry::AnyOp& op, std::span<const NamedArgument> arguments) {
  registry::NamedArguments all{op};
  for (const NamedArgument& argument : arguments) all.add(argument);
  return all;
}

}  // namespace

JsonOp JsonOp::compile(const Compiler& compiler, std::string_view spec) {
  return JsonOp{registry::AnySpec{Json::parse(spec)}.compile(compiler)};
}

void JsonOp::execute(const Stream& stream, std::span<const NamedArgument> arguments) const {
  op_->execute(stream, sorted(*op_, arguments).in_order());
}

std::size_t JsonOp::workspace_bytes(std::span<const NamedArgument> arguments) const {
  return op_->workspace_bytes(sorted(*op_, arguments).in_order());
}

std::string JsonOp::spec() const { return op_->spec().dump(); }
const Binary& JsonOp::binary() const noexcept { return op_->binary(); }

}  // namespace kjit
