// What a kernel's parameters are in C++, which PTX does not say.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <kjit/core/dtype.hpp>

namespace kjit::jit {

struct DeclaredParameter {
  std::optional<bool> pointer{};  // empty if it is not known
  bool to_const = false;
  std::optional<DType> dtype{};  // of the value, or of what it points to
};

/// From the symbol if that is mangled, and else from the source. What they leave in doubt is left unknown.
std::vector<DeclaredParameter> declared_parameters(std::string_view source, const std::string& symbol,
                                                   std::size_t count);

}  // namespace kjit::jit
