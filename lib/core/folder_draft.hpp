#pragma once

#include "core/files.hpp"

namespace kjit {

/// A new folder's files, out of sight until they are whole. An empty folder that is there already stays,
/// since it may be a mount point or have a mode of its own: the draft is then inside it.
class FolderDraft {
 public:
  /// Throws unless the folder is absent or empty.
  static void require_free(const fs::path& folder);

  /// It takes the place of any draft whose writer was killed, and throws if that one still lives.
  explicit FolderDraft(fs::path folder);
  FolderDraft(const FolderDraft&) = delete;
  FolderDraft& operator=(const FolderDraft&) = delete;

  /// Removes it, unless it was finished.
  ~FolderDraft();

  const fs::path& path() const { return path_; }

  /// `last` appears after the other files. If they cannot be moved they are kept, and the error says where.
  void finish(const fs::path& last);

 private:
  fs::path folder_;
  fs::path path_;
  FileDescriptor lock_;
  bool finished_ = false;
};

}  // namespace kjit
