#pragma once

#include <fmt/core.h>

#include <kjit/core/error.hpp>

namespace kjit {

/// Throws an `Exception` with a formatted message. Cold, so that checks stay cheap on the launch path.
template <class Exception = InvalidArgument, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Exception{fmt::format(format, std::forward<Args>(args)...)};
}

/// Runs `body`, and puts `where` in front of the message of any InvalidArgument from it.
template <class Body>
decltype(auto) blaming(std::string_view where, Body&& body) {
  try {
    return body();
  } catch (const InvalidArgument& error) {
    fail("{}: {}", where, error.what());
  }
}

}  // namespace kjit
