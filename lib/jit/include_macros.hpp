#pragma once

#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace kjit::jit {

/// Finds what `#include MACRO` may stand for, as Thrust writes it. Conditions are not evaluated, so every
/// definition counts. Macros with parameters are not followed.
class IncludeMacros {
 public:
  /// Any line; only a `#define` is noted.
  void note_definition(std::string_view line);
  void note_use(std::string_view operand);

  std::set<std::string> expansions() const;

 private:
  std::unordered_map<std::string, std::vector<std::string>> definitions_;
  std::set<std::string> uses_;
};

}  // namespace kjit::jit
