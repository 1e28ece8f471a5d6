// The one comparison that every op must pass.
#pragma once

#include <span>
#include <string>

#include <kjit/registry/testing.hpp>

#include "registry/guarded_tensor.hpp"
#include "registry/op_type.hpp"

namespace kjit::registry {

using kjit::Parity;

void merge(Parity& parity, const Parity& other);

/// An element may differ by its slack plus half a unit in `dtype`'s last place. NaN never passes for a
/// number; where NaN is expected, the element must not have been written.
Parity compare(std::string_view name, DType dtype, std::span<const double> results,
               std::span<const ops::Expected> expected);

/// Seeded operands between guard bands, on the host and on the device.
class Trial {
 public:
  Trial(const Context& context, const std::vector<Operand>& operands, Layout layout, std::uint64_t seed);

  void add(const Operand& operand);

  /// Compares the outputs. The inputs, and the guard bands around the outputs, must be as they were.
  Parity inspect(const ops::Outputs& expected);

  /// What the outputs now hold.
  Values outputs();

  Stream stream;
  Tensors tensors;
  ops::Inputs inputs;

 private:
  struct Staged {
    Operand operand;
    GuardedTensor host;
    Buffer<std::byte> device;
  };

  Parity inspect(Staged& staged, const ops::Outputs& expected) const;

  Context context_;
  Layout layout_;
  std::uint64_t seed_;
  std::vector<Staged> staged_;
};

/// Runs the op in a Trial, against its reference. That takes its snippets' values from the plain kernel, or
/// from what `other_snippets` makes of the inputs.
Parity check_parity(const Context& context, const AnyOp& op, const ops::Sizes& sizes, Layout layout,
                    const std::function<ops::RunSnippet(const Values&)>& other_snippets = {});

/// The same in every layout.
Parity check_parity(const Context& context, const AnyOp& op, const ops::Sizes& sizes);

}  // namespace kjit::registry
