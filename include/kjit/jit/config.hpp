#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <kjit/core/dtype.hpp>
#include <kjit/core/export.hpp>

namespace kjit {

/// The values that specialise a kernel. Its source sees them as the members of a `struct Config`.
class KJIT_API Config {
 public:
  /// `static constexpr T name = value;`, exact to the bit. Integers narrower than int become int.
  template <class T>
  Config& set(std::string_view name, T value) requires std::is_arithmetic_v<T> {
    return define(name, {scalar(value)}, false);
  }

  /// `static constexpr kjit::device::Array<T, N> name = {...};`
  template <class T>
  Config& set(std::string_view name, const std::vector<T>& values) requires std::is_arithmetic_v<T> {
    std::vector<Scalar> scalars;
    scalars.reserve(values.size());
    for (const T value : values) scalars.push_back(scalar(value));
    return define(name, scalars, true);
  }

  /// `using name = kjit::device::bf16;`, and so on.
  Config& set(std::string_view name, DType dtype);

  /// The generated header; empty if nothing is set.
  std::string header() const;

 private:
  friend struct detail::Access;

  using Scalar = std::variant<bool, std::int32_t, std::uint32_t, std::int64_t, std::uint64_t, float, double>;

  template <class T>
  static Scalar scalar(T value) {
    if constexpr (std::integral<T> && sizeof(T) == 8) {
      return std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>{value};
    } else {
      return value;
    }
  }

  Config& define(std::string_view name, const std::vector<Scalar>& values, bool array);

  std::map<std::string, std::string, std::less<>> state_;  // declarations, by name
};

}  // namespace kjit
