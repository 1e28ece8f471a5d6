// What most tests use.
#pragma once

#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <kjit/kjit.hpp>

#include "core/files.hpp"
#include "core/process.hpp"

#define CHECK_CONTAINS(text, part)                        \
  do {                                                    \
    const std::string whole_text{std::string_view{text}}; \
    INFO(whole_text);                                     \
    CHECK(whole_text.find(part) != std::string::npos);    \
  } while (false)

/// The expression after `part` throws an `Exception` whose message holds `part`.
#define CHECK_ERROR(Exception, part, ...) \
  CHECK_CONTAINS(kjit::test::message_of<Exception>([&] { static_cast<void>(__VA_ARGS__); }), part)

namespace kjit::test {

template <class Exception>
std::string message_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

struct TempDir : TemporaryFolder {
  fs::path operator/(std::string_view name) const { return path() / name; }
  fs::path write(std::string_view name, std::string_view text) const;
};

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  const char* name_;
  std::optional<std::string> before_;
};

/// Collects the library's log while it lives.
struct CapturedLog {
  CapturedLog();
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog();

  std::string text;
};

/// Seeded choices for property tests.
class Random {
 public:
  explicit Random(unsigned seed) : engine_{seed} {}

  int between(int least, int most) { return least + static_cast<int>(engine_() % (most - least + 1U)); }
  bool coin() { return between(0, 1) == 1; }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

/// Where the tests and the `kjit` command were built.
fs::path build_dir();

ProcessResult run_kjit(std::vector<std::string> arguments);

std::string read_text(const fs::path& path);

std::string replaced(std::string_view text, std::string_view part, std::string_view by);

int occurrences(std::string_view text, std::string_view part);

/// A kernel that compiles quickly. Each `value` gives another key.
Program tiny_program(int value = 0);

}  // namespace kjit::test
