#include "registry/config_values.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <utility>

#include "core/dtype.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit::registry {
namespace {

template <class T>
T number_as(const Json& value) {
  if constexpr (std::integral<T>) return static_cast<T>(value.integer());
  if (std::abs(value.number()) > std::numeric_limits<float>::max())
    fail("{} does not fit a float", value.dump());
  return static_cast<T>(value.number());
}

void set_numbers(Config& config, std::string_view name, const Json::Array& values, bool as_list) {
  const auto set = [&]<class T>(T /*type*/) {
    std::vector<T> numbers(values.size());
    std::ranges::transform(values, numbers.begin(), number_as<T>);
    as_list ? config.set(name, numbers) : config.set(name, numbers[0]);
  };
  if (std::ranges::any_of(values, &Json::is_real)) return set(float{});
  if (std::ranges::all_of(values, [](const Json& value) { return std::in_range<int>(value.integer()); }))
    return set(int{});
  set(std::int64_t{});
}

/// Dividing by 1e4 gives another result as an int than as a float.
Json typed_number(std::string_view text) {
  const bool suffixed = text.size() > 1 && text.ends_with('f');
  const Json number = Json::parse(text.substr(0, text.size() - (suffixed ? 1 : 0)));
  if (suffixed) return number.number();
  if (const auto whole = exact_integer(number.number());
      whole && number.is_real() && text.find('.') == text.npos)
    fail("{0} may be an integer or a float: write {1} or {1}.0", text, *whole);
  return number;
}

Json typed_value(std::string_view text) {
  if (text == "true" || text == "false") return text == "true";
  if (text.empty() || std::isalpha(static_cast<unsigned char>(text[0])) != 0) return text;
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  if (!bracketed && text.find(',') == text.npos) return typed_number(text);
  if (!bracketed) fail("write a list in brackets, and a number with a point and no commas");
  Json::Array list;
  for (const std::string_view piece : split(text.substr(1, text.size() - 2), ','))
    list.push_back(typed_number(trim(piece)));
  return list;
}

}  // namespace

void set_value(Config& config, std::string_view name, const Json& value) {
  blaming(quote(name), [&] {
    if (value == true || value == false) {
      config.set(name, value.boolean());
    } else if (value.is_string()) {
      config.set(name, parse_dtype(value.string()));
    } else {
      set_numbers(config, name, value.is_array() ? value.array() : Json::Array{value}, value.is_array());
    }
  });
}

void set_typed(Config& config, std::string_view assignment) {
  const std::size_t equals = assignment.find('=');
  if (equals == assignment.npos) fail("expected NAME=VALUE, got {}", quote(assignment));
  const std::string_view name = trim(assignment.substr(0, equals));
  const std::string text = lowercase(trim(assignment.substr(equals + 1)));
  set_value(config, name, blaming(quote(name), [&] { return typed_value(text); }));
}

}  // namespace kjit::registry
