#pragma once

#include "support/support.hpp"

namespace kjit::test {

/// A change to a file of kernels_src.
struct Fault {
  std::string file;
  std::string right;
  std::string wrong;
};

Compiler faulty_compiler(const Context& context, const Fault& fault, std::optional<Arch> older = {});

}  // namespace kjit::test
