#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "core/files.hpp"

namespace kjit {

struct ProcessResult {
  int status;  // the exit status, or 128 plus the signal
  std::string output;
  std::string errors;
};

/// A program started without a shell. One that is never waited for is killed.
class Process {
 public:
  /// `command[0]` is a path. `input` is a seekable file on standard input.
  explicit Process(const std::vector<std::string>& command, std::string_view input = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  ProcessResult wait();

 private:
  FileDescriptor output_;
  FileDescriptor errors_;
  pid_t id_ = 0;
};

}  // namespace kjit
