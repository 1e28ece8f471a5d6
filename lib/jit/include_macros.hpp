#pragma once

#include <compare>
#include <set>
#include <span>
#include <unordered_map>

#include "jit/directives.hpp"

namespace kjit::jit {

/// A header that the preprocessor may look for.
struct HeaderName {
  auto operator<=>(const HeaderName&) const = default;

  std::string name;
  bool quoted = false;
  bool next = false;  // for an #include_next
};

/// Finds the headers that macros may name, in an #include or a __has_include. Every definition of a macro
/// counts, as does none, and they expand in every order. So it finds too many, which only widens a key.
class IncludeMacros {
 public:
  /// What follows a #define. The text must outlive this.
  void define(std::string_view definition);

  /// An #include's operand, or an #if's condition.
  std::set<HeaderName> headers_in(const Directive& directive);

 private:
  /// __has_include, or a macro that leads to it.
  struct Probe {
    std::string_view name;
    std::size_t searched = 0;  // definitions, for uses of it
  };

  std::set<HeaderName> explore(const std::string& start);
  std::vector<std::string> expansions_at(const std::string& text, std::size_t start) const;
  void find_probes();

  std::unordered_map<std::string_view, std::vector<std::string_view>> definitions_;  // after the name
  std::vector<std::string_view> in_order_;
  std::vector<Probe> probes_;
  std::size_t budget_ = 1 << 20;  // of texts, since macros may refer to each other in a circle
};

}  // namespace kjit::jit
