#pragma once

#include <fmt/core.h>

#include <functional>
#include <string_view>

namespace kjit::log {

enum class Level { off, warn, info, debug };

/// Whether KJIT_LOG lets messages of this level through. It defaults to `warn`.
bool enabled(Level level);
void write(Level level, std::string_view message);

/// Sends messages to `sink` in place of stderr; an empty sink restores stderr.
void redirect(std::function<void(std::string_view)> sink);

template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  if (enabled(Level::warn)) write(Level::warn, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  if (enabled(Level::info)) write(Level::info, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  if (enabled(Level::debug)) write(Level::debug, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kjit::log
