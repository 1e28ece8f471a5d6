#include "core/interrupt.hpp"

#include <utility>

namespace kjit {
namespace {

thread_local const std::function<bool()>* current = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<bool()> wanted)
    : wanted_{std::move(wanted)}, outer_{std::exchange(current, &wanted_)} {}

InterruptScope::~InterruptScope() { current = outer_; }

void check_interrupt() {
  if (current != nullptr && *current && (*current)()) throw Interrupted{};
}

}  // namespace kjit
