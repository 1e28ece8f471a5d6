#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace kjit {

/// A JSON value. Only json.cpp includes nlohmann/json, which adds seconds to each file that does.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  static constexpr std::uint64_t max_file_bytes = 16U << 20U;
  static constexpr std::size_t max_depth = 32;

  Json();
  Json(bool value);
  Json(double value);
  Json(std::int64_t value);
  Json(std::integral auto value) : Json{static_cast<std::int64_t>(value)} {}
  Json(std::string value);
  Json(std::string_view value);
  Json(const char* value);
  Json(Array values);
  Json(Object members);

  // Out of line, so that the recursive variant's machinery is compiled once.
  Json(const Json& other);
  Json(Json&& other) noexcept;
  Json& operator=(const Json& other);
  Json& operator=(Json&& other) noexcept;
  ~Json();

  /// Refuses repeated keys, and nesting past `max_depth`.
  static Json parse(std::string_view text);

  /// Python writes a bare Infinity, which is no JSON. It becomes what transformers now writes for it.
  static std::string with_infinities_spelt(std::string_view text);

  /// One member of an object, or null. It stops there, which spares most of a large file.
  static Json parse_member(std::string_view text, std::string_view key);

  /// One line, or indented if `pretty`.
  std::string dump(bool pretty = false) const;

  bool is_null() const noexcept { return std::holds_alternative<std::monostate>(value_); }
  bool is_real() const noexcept { return std::holds_alternative<double>(value_); }
  bool is_string() const noexcept { return std::holds_alternative<std::string>(value_); }
  bool is_array() const noexcept { return std::holds_alternative<Array>(value_); }

  // Each throws "expected ..., got ..." for a value of another kind. 1e4 counts as an integer.
  bool boolean() const;
  std::int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const Array& array() const;
  const Object& object() const;

  const Json* find(std::string_view key) const;
  const Json& at(std::string_view key) const;

  bool operator==(const Json& other) const;

 private:
  template <class T>
  const T& expect(std::string_view kind) const;

  friend class JsonBridge;
  std::variant<std::monostate, bool, std::int64_t, double, std::string, Array, Object> value_;
};

}  // namespace kjit
