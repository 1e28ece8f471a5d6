#include "core/log.hpp"

#include <array>
#include <cstdio>
#include <mutex>

#include "core/text.hpp"

namespace kjit::log {
namespace {

constexpr std::array<std::string_view, 4> level_names{"off", "warning", "info", "debug"};

struct Output {
  std::mutex mutex;
  std::function<void(std::string_view)> sink;
};

// Never destroyed, because destructors of users' static objects may log.
Output& output() {
  static auto* const instance = new Output;
  return *instance;
}

Level configured_level() {
  const std::string wanted = lowercase(trim(environment("KJIT_LOG").value_or("warn")));
  for (std::size_t level = 0; level < level_names.size(); ++level) {
    if (wanted == level_names[level]) return static_cast<Level>(level);
  }
  if (wanted != "warn") {
    write(Level::warn, fmt::format("KJIT_LOG is {}; expected off, warn, info or debug", quote(wanted)));
  }
  return Level::warn;
}

}  // namespace

bool enabled(Level level) {
  static const Level configured = configured_level();
  return level <= configured;
}

void write(Level level, std::string_view message) {
  const std::string line =
      fmt::format("kjit {}: {}\n", level_names[static_cast<std::size_t>(level)], message);
  const std::scoped_lock lock{output().mutex};
  if (output().sink) {
    output().sink(line);
  } else {
    std::fputs(line.c_str(), stderr);
  }
}

void redirect(std::function<void(std::string_view)> sink) {
  const std::scoped_lock lock{output().mutex};
  output().sink = std::move(sink);
}

}  // namespace kjit::log
