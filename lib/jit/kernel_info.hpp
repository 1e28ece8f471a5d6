#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include <kjit/jit/binary.hpp>

namespace kjit::jit {

/// Each kernel's resource use, from the output of `ptxas -v`, ordered by name.
std::vector<KernelResources> parse_resources(std::string_view log);

struct Parameter {
  /// PTX spells pointers as integers, and all structs as bytes.
  enum class Kind { integer, floating, bytes };

  Kind kind;
  std::size_t size;

  bool operator==(const Parameter&) const = default;
};

/// The parameters of the kernel called `name`, if the PTX has one.
std::optional<std::vector<Parameter>> parse_parameters(std::string_view ptx, std::string_view name);

}  // namespace kjit::jit
