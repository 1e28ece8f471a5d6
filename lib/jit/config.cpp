#include <kjit/jit/config.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/snippet.hpp"
#include "jit/tokens.hpp"

namespace kjit {
namespace {

/// In the order of Config::Scalar's alternatives.
constexpr std::array scalar_types{"bool",  "int",   "unsigned", "long long", "unsigned long long",
                                  "float", "double"};

std::string checked_name(std::string_view name) {
  if (!jit::is_identifier(name)) fail("config: the name {} is not a C++ identifier", quote(name));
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
  state_[checked_name(name)] = {
      array ? fmt::format("KJIT_CONSTANT kjit::device::Array<{}, {}> {} = {{{{{}}}}};", type, values.size(),
                          name, literals)
            : fmt::format("KJIT_CONSTANT {} {} = {};", type, name, literals)};
  return *this;
}

Config& Config::set(std::string_view name, DType dtype) {
  state_[checked_name(name)] = {fmt::format("using {} = {};", name, jit::device_type(dtype))};
  return *this;
}

std::string_view Config::take_name(std::string_view& names) {
  const std::string_view name = names.substr(0, names.find(','));
  names.remove_prefix(std::min(name.size() + 1, names.size()));
  return trim(name);
}

std::string Config::header() const {
  if (state_.empty()) return {};
  std::string ahead;
  std::string members;
  for (const auto& [name, member] : state_) {
    ahead += member.ahead;
    members.append("  ").append(member.declaration).append("\n");
  }
  return fmt::format("#pragma once\n\n#include <kjit/common/{}.cuh>\n\n{}struct Config {{\n{}}};\n",
                     ahead.empty() ? "types" : "snippet", ahead, members);
}

}  // namespace kjit
