#include "jit/line_info.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"

namespace kjit::jit {
namespace {

fs::path path_inside(fs::path folder, const fs::path& name) {
  for (const fs::path& part : name.relative_path()) folder /= part == ".." ? "__" : part;
  return folder;
}

}  // namespace

std::string literal_path(const fs::path& path) {
  if (std::ranges::any_of(path.native(), needs_escape))
    fail<FileError>("the path {} holds a quote, a backslash or a control character", quote(path.native()));
  return '"' + path.native() + '"';
}

void place_sources(Unit& unit, const fs::path& folder) {
  try {
    for (SourceFile& file : unit.files) {
      const fs::path path = path_inside(folder, file.name);
      const std::string directive = fmt::format("#line 1 {}\n", literal_path(path));
      make_directories(path.parent_path(), 0700);
      write_file_atomically(path, file.written);
      if (!file.respelt.empty()) file.respelt.insert(0, directive);
      file.written.insert(0, directive);
    }
  } catch (const FileError& error) {
    log::warn("a profiler will not find this kernel's source: {}", error.what());
  }
}

}  // namespace kjit::jit
