#pragma once

#include <memory>
#include <string>

namespace kjit::models {

/// A regular expression in Python's dialect, which is how configs name modules.
class Pattern {
 public:
  /// As `re.match` and as `re.search`.
  enum Place { at_start, anywhere };

  explicit Pattern(std::string_view text, Place place = at_start);

  /// Throws if the pattern backtracks without end.
  bool matches(std::string_view name) const;

 private:
  std::string text_;
  std::shared_ptr<void> code_;
};

}  // namespace kjit::models
