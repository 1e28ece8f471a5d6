#pragma once

#include <utility>

#include <kjit/core/export.hpp>

namespace kjit::detail {

/// The friend of every public handle, so that their internals need no public members.
struct Access {
  template <class Handle>
  static const auto& state(const Handle& handle) noexcept {
    return handle.state_;
  }

  template <class Handle>
  static auto& state_to_change(Handle& handle) noexcept {
    return handle.state_;
  }

  template <class Handle, class... Args>
  static Handle make(Args&&... args) {
    return Handle(std::forward<Args>(args)...);
  }
};

}  // namespace kjit::detail

namespace kjit {

template <class Handle>
auto& state_of(const Handle& handle) noexcept {
  return *detail::Access::state(handle);
}

}  // namespace kjit
