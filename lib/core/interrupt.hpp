// Lets whoever embeds kjit stop a long call, as Python must on Ctrl-C and at exit.
#pragma once

#include <exception>
#include <functional>

namespace kjit {

/// No kjit::Error, so that code which recovers from those lets it through.
class Interrupted : public std::exception {
 public:
  const char* what() const noexcept override { return "interrupted"; }
};

/// While it lives, `check_interrupt` on this thread asks `wanted`. Once that says yes, it must go on doing
/// so.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> wanted);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  std::function<bool()> wanted_;
  const std::function<bool()>* outer_;
};

/// Throws Interrupted if this thread is to stop.
void check_interrupt();

}  // namespace kjit
