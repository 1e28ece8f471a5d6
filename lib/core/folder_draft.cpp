#include "core/folder_draft.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <vector>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit {
namespace {

constexpr const char* draft_name = ".kjit-draft";

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> entries{fs::directory_iterator{folder, error}, fs::directory_iterator{}};
  if (error) fail<FileError>("cannot read {}: {}", quote(folder.native()), error.message());
  return entries;
}

}  // namespace

void FolderDraft::require_free(const fs::path& folder) {
  const auto is_harmless = [](const fs::path& entry) {
    return entry.filename() == draft_name || entry.filename() == "lost+found";
  };
  std::error_code ignored;
  if (fs::exists(folder, ignored) &&
      !(fs::is_directory(folder, ignored) && std::ranges::all_of(entries_of(folder), is_harmless)))
    fail("{} already holds something; name a new folder", quote(folder.native()));
}

FolderDraft::FolderDraft(fs::path folder) : folder_{std::move(folder)} {
  require_free(folder_);
  std::error_code ignored;
  path_ = fs::exists(folder_, ignored) ? folder_ / draft_name : fs::path{folder_.native() + draft_name};
  make_directories(path_);
  lock_ = FileDescriptor{::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)};
  if (!lock_) fail_on_file("create", path_);
  if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail("another run is writing {}", quote(folder_.native()));
  for (const fs::path& left : entries_of(path_)) fs::remove_all(left, ignored);
}

FolderDraft::~FolderDraft() {
  std::error_code ignored;
  if (!finished_) fs::remove_all(path_, ignored);
}

void FolderDraft::finish(const fs::path& last) {
  finished_ = true;
  try {
    if (!fs::exists(folder_)) return fs::rename(path_, folder_);
    require_free(folder_);
    std::vector<fs::path> entries = entries_of(path_);
    std::ranges::stable_partition(entries, [&](const fs::path& entry) { return entry.filename() != last; });
    for (const fs::path& entry : entries) fs::rename(entry, folder_ / entry.filename());
    fs::remove(path_);
  } catch (const std::exception& error) {
    const fs::path kept =
        temporary_name(fs::path{path_}.replace_filename(folder_.filename()));  // from the next run
    std::error_code stays;
    fs::rename(path_, kept, stays);
    fail<FileError>("cannot finish {}: {}. The result is in {}", quote(folder_.native()), error.what(),
                    quote((stays ? path_ : kept).native()));
  }
}

}  // namespace kjit
