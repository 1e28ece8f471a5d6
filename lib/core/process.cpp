#include "core/process.hpp"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

namespace kjit {
namespace {

constexpr std::uint64_t max_output_bytes = std::uint64_t{1} << 30U;

/// Files in memory, unlike pipes, never fill up and so need no reader while the child runs.
FileDescriptor memory_file(std::string_view contents = {}) {
  FileDescriptor file{::memfd_create("kjit", MFD_CLOEXEC)};
  if (!file) fail_on_file("create", "a memory file");
  file.write_all("a memory file", contents);
  ::lseek(file.get(), 0, SEEK_SET);
  return file;
}

std::string contents_of(const FileDescriptor& file) {
  ::lseek(file.get(), 0, SEEK_SET);
  return file.read_all("a program's output", max_output_bytes);
}

int reap(pid_t id) {
  int status = 0;
  while (::waitpid(id, &status, 0) < 0 && errno == EINTR) {
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

Process::Process(const std::vector<std::string>& command, std::string_view input)
    : output_{memory_file()}, errors_{memory_file()} {
  const FileDescriptor input_file = memory_file(input);
  std::vector<char*> arguments(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = const_cast<char*>(command[i].c_str());

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, input_file.get(), STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, output_.get(), STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, errors_.get(), STDERR_FILENO);
  const int error = ::posix_spawn(&id_, command.at(0).c_str(), &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    errno = error;
    fail_on_file("run", command[0]);
  }
}

Process::~Process() {
  if (id_ == 0) return;
  ::kill(id_, SIGKILL);
  reap(id_);
}

ProcessResult Process::wait() {
  const int status = reap(std::exchange(id_, 0));
  return {status, contents_of(output_), contents_of(errors_)};
}

}  // namespace kjit
