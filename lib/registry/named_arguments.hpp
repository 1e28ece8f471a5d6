#pragma once

#include <array>

#include <kjit/registry/json_op.hpp>

#include "registry/op_type.hpp"

namespace kjit::registry {

/// Puts a call's arguments in its op's order, and allocates nothing.
class NamedArguments {
 public:
  explicit NamedArguments(const OpType& type) : type_{type} {}

  /// Throws unless the op has it, of that kind, and it is not yet given.
  void add(const NamedArgument& argument);

  std::span<const Argument> in_order() const { return {arguments_.data(), type_.arguments.size()}; }

 private:
  const OpType& type_;
  std::array<Argument, 32> arguments_;  // the most of KJIT_ARGUMENTS
};

/// An argument's place in the op's order. Throws if it has none.
std::size_t argument_index(const OpType& type, std::string_view name);

}  // namespace kjit::registry
