// Turns a Problem's operands into bytes and arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <kjit/registry/testing.hpp>

#include "ops/element.hpp"
#include "registry/op_type.hpp"

namespace kjit::registry {

/// A deviate of mean 0 and variance 1, near to normal, that depends on its arguments alone.
double noise_at(std::uint64_t seed, std::int64_t index);

/// The first `count` elements of an input, rounded to its dtype.
std::vector<double> generate(const ops::Operand& operand, std::uint64_t seed, std::int64_t count);

/// One call's arguments, in the op's order.
std::vector<Argument> arguments_for(const AnyOp& op, const Tensors& tensors,
                                    const std::map<std::string, double>& scalars);

}  // namespace kjit::registry
