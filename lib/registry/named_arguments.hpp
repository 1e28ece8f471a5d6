#pragma once

#include <array>

#include <kjit/registry/json_op.hpp>

#include "registry/op_type.hpp"

namespace kjit::registry {

/// Puts a call's arguments in its op's order, and allocates nothing.
class NamedArguments {
 public:
  explicit NamedArguments(const AnyOp& op) : op_{op} {}

  /// Throws unless the op has it, of that kind, and it is not yet given.
  void add(const NamedArgument& argument);

  std::span<const Argument> in_order() const { return {arguments_.data(), op_.arguments().size()}; }

 private:
  const AnyOp& op_;
  std::array<Argument, 32> arguments_;  // with all that a spec may declare
};

/// An argument's place in the op's order. Throws if it has none.
std::size_t argument_index(const AnyOp& op, std::string_view name);

}  // namespace kjit::registry
