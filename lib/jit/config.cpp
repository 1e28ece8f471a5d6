#include <kjit/jit/config.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cmath>
#include <limits>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit {
namespace {

/// In the order of Config::Scalar's alternatives.
constexpr std::array scalar_types{"bool",  "int",   "unsigned", "long long", "unsigned long long",
                                  "float", "double"};

std::string checked_name(std::string_view name) {
  const auto is_word = [](unsigned char c) { return c < 0x80 && (std::isalnum(c) != 0 || c == '_'); };
  if (name.empty() || !std::ranges::all_of(name, is_word) || (name[0] >= '0' && name[0] <= '9')) {
    fail("config: the name {} is not a C++ identifier", quote(name));
  }
  return std::string{name};
}

template <class T>
std::string literal(T value) {
  if constexpr (std::floating_point<T>) {
    constexpr bool single = sizeof(T) == 4;
    if (std::isfinite(value)) return fmt::format("{:a}{} /* {} */", value, single ? "f" : "", value);
    // NVRTC has no constant for infinity or NaN.
    const auto bits = std::bit_cast<std::conditional_t<single, std::uint32_t, std::uint64_t>>(value);
    return fmt::format("__builtin_bit_cast({}, {:#x}{})", single ? "float" : "double", bits,
                       single ? "U" : "ULL");
  } else if constexpr (std::is_signed_v<T>) {
    // The magnitude of the lowest value does not fit its type.
    return value == std::numeric_limits<T>::min() ? std::to_string(value + 1) + " - 1"
                                                  : std::to_string(value);
  } else if constexpr (std::same_as<T, bool>) {
    return value ? "true" : "false";
  } else {
    return fmt::format_int{value}.str() + 'U';
  }
}

}  // namespace

Config& Config::define(std::string_view name, const std::vector<Scalar>& values, bool array) {
  if (values.empty()) fail("config: the array {} is empty", quote(name));
  std::string literals;
  for (const Scalar& value : values) {
    if (!literals.empty()) literals += ", ";
    literals += std::visit([](auto v) { return literal(v); }, value);
  }

  const std::string_view type = scalar_types[values[0].index()];
  state_[checked_name(name)] = array
                                   ? fmt::format("KJIT_CONSTANT kjit::device::Array<{}, {}> {} = {{{{{}}}}};",
                                                 type, values.size(), name, literals)
                                   : fmt::format("KJIT_CONSTANT {} {} = {};", type, name, literals);
  return *this;
}

Config& Config::set(std::string_view name, DType dtype) {
  state_[checked_name(name)] = fmt::format("using {} = kjit::device::{};", name, to_string(dtype));
  return *this;
}

std::string Config::header() const {
  if (state_.empty()) return {};
  std::string text = "#pragma once\n\n#include <kjit/common/types.cuh>\n\nstruct Config {\n";
  for (const auto& [name, declaration] : state_) text.append("  ").append(declaration).append("\n");
  return text + "};\n";
}

}  // namespace kjit
