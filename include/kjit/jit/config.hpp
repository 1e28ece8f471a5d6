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

  /// An enum, as its number.
  template <class T>
  Config& set(std::string_view name, T value) requires std::is_enum_v<T> {
    return set(name, static_cast<std::underlying_type_t<T>>(value));
  }

  /// Each value, under its name in a list with commas.
  Config& set_all(std::string_view names, const auto&... values) {
    (set(take_name(names), values), ...);
    return *this;
  }

  /// Of a struct that has a KJIT_CONFIG.
  static Config of(const auto& spec) { return spec.kjit_config(); }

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

  static std::string_view take_name(std::string_view& names);
  Config& define(std::string_view name, const std::vector<Scalar>& values, bool array);

  struct Member {
    std::string declaration;
    std::string ahead{};  // what it needs before the struct
  };

  std::map<std::string, Member, std::less<>> state_;
};

/// In a struct, names the members that `Config::of` takes.
#define KJIT_CONFIG(...)                                                                             \
  ::kjit::Config kjit_config() const { return ::kjit::Config{}.set_all(#__VA_ARGS__, __VA_ARGS__); } \
  static_assert(true)

}  // namespace kjit
