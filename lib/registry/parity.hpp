// The one comparison that every op must pass.
#pragma once

#include <span>
#include <string>

#include "registry/guarded_tensor.hpp"
#include "registry/op_type.hpp"

namespace kjit::registry {

struct Parity {
  double worst = 0;     // the largest error, as a share of its element's tolerance
  std::string failure;  // the first thing that was wrong
  double largest_error = 0;
  double reference_microseconds = 0;

  bool passed() const { return failure.empty(); }
  void merge(const Parity& other);
};

/// An element may differ by its slack plus half a unit in `dtype`'s last place. NaN never passes for a
/// number; where NaN is expected, the element must not have been written.
Parity compare(std::string_view name, DType dtype, std::span<const double> results,
               std::span<const ops::Expected> expected);

/// Runs the op on seeded inputs and compares it with its reference. It must also leave its inputs, and the
/// guard bands around its outputs, as they were.
Parity check_parity(const Context& context, const AnyOp& op, const ops::Sizes& sizes, Layout layout,
                    std::uint64_t seed = 1);

/// The same in every layout.
Parity check_parity(const Context& context, const AnyOp& op, const ops::Sizes& sizes);

}  // namespace kjit::registry
