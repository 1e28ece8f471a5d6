// Makes a snippet a function that a kernel finds in its Config.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <kjit/core/named_tensors.hpp>
#include <kjit/jit/config.hpp>

namespace kjit::jit {

inline constexpr std::size_t max_snippet_bytes = 64 << 10;

/// The text with no byte order mark, carriage returns or blank end; empty if it has no code. Throws if it
/// could reach outside its function.
std::string checked_snippet(std::string_view field, std::string_view text);

bool mentions(std::string_view snippet, std::string_view name);

/// `Config::<name>::apply(const SnippetTensors&, <parameters>)`.
struct SnippetFunction {
  void add_to(Config& config) const;

  std::string_view name;
  std::string_view field;  // which the compiler's errors name, with the snippet's own lines
  std::string_view result;
  std::string parameters;
  std::string snippet;
  TensorTypes inputs{};
  std::string before{};  // statements ahead of the snippet

  /// Statements that return, given the snippet's value as `kjit_result`.
  std::string after = "return kjit_result;";

  /// If given, `apply_generic` takes these. It gives 0 unless the snippet is arithmetic that compiles on
  /// them.
  std::string generic_parameters{};
};

std::string device_type(DType dtype);

/// `using name = kjit::device::Types<...>;`
void set_types(Config& config, std::string_view name, std::span<const DType> dtypes);

}  // namespace kjit::jit
