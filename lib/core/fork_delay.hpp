#pragma once

namespace kjit {

/// Makes a fork on another thread wait until it ends. A child has none of its parent's other threads, so it
/// would wait for ever on a lock or a compile that one of them had in hand.
///
/// Its scope may hold neither another ForkDelay nor a wait for one to begin.
class ForkDelay {
 public:
  ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
  ~ForkDelay();
};

}  // namespace kjit
