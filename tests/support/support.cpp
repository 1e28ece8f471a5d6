#include "support/support.hpp"

#include <cstdlib>

#include "core/log.hpp"
#include "core/text.hpp"

namespace kjit::test {

fs::path TempDir::write(std::string_view name, std::string_view text) const {
  fs::path file = path() / name;
  make_directories(file.parent_path());
  write_file_atomically(file, text);
  return file;
}

ScopedVariable::ScopedVariable(const char* name, const std::string& value)
    : name_{name}, before_{environment(name)} {
  ::setenv(name, value.c_str(), 1);
}

ScopedVariable::~ScopedVariable() { before_ ? ::setenv(name_, before_->c_str(), 1) : ::unsetenv(name_); }

CapturedLog::CapturedLog() {
  log::redirect([this](std::string_view line) { text += line; });
}

CapturedLog::~CapturedLog() { log::redirect({}); }

fs::path build_dir() { return fs::read_symlink("/proc/self/exe").parent_path(); }

ProcessResult run_kjit(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), build_dir() / "kjit");
  return Process{arguments}.wait();
}

std::string read_text(const fs::path& path) { return read_file(path, 1U << 30U); }

std::string replaced(std::string_view text, std::string_view part, std::string_view by) {
  return std::string{text}.replace(text.find(part), part.size(), by);
}

int occurrences(std::string_view text, std::string_view part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

Program tiny_program(int value) {
  return {
      .source = R"(extern "C" __global__ void fill(int* out, float scale) { *out = Config::value * scale; })",
      .config = Config{}.set("value", value),
      .options = {"--minimal"}};
}

}  // namespace kjit::test
