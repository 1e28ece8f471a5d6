// Where files and bundles are written.

#include <fcntl.h>
#include <sys/stat.h>

#include "core/safetensors.hpp"
#include "jit/bundle.hpp"
#include "support/support.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("unit");

TEST_CASE("a file is written through links, and keeps its mode") {
  const TempDir folder;
  fs::create_symlink("second", folder / "first");
  fs::create_symlink("file", folder / "second");
  write_file_atomically(folder / "first", "old");
  constexpr auto mine = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(folder / "file", mine);
  write_file_atomically(folder / "first", "new");
  CHECK(fs::is_symlink(folder / "first"));
  CHECK(read_text(folder / "file") == "new");
  CHECK(fs::status(folder / "file").permissions() == mine);

  fs::create_symlink("loop", folder / "loop");
  CHECK_ERROR(FileError, "symbolic links", write_file_atomically(folder / "loop", "text"));
}

TEST_CASE("a FIFO is written to, and stays") {
  const TempDir folder;
  const fs::path fifo = folder / "fifo";
  REQUIRE(::mkfifo(fifo.c_str(), 0600) == 0);
  const FileDescriptor reader{::open(fifo.c_str(), O_RDONLY | O_NONBLOCK)};
  write_safetensors(fifo, {{"key", "value"}}, {}, [](const ByteSink& /*sink*/) {});
  CHECK_CONTAINS(reader.read_all(fifo, 4096), R"("key":"value")");
  CHECK(fs::is_fifo(fifo));
}

TEST_CASE("a bundle is written into its folder, which may be a mount point or a working directory") {
  const TempDir folder;
  const auto inode = [&] {
    struct stat status {};
    ::stat(folder.path().c_str(), &status);
    return status.st_ino;
  };
  fs::create_directory(folder / "lost+found");
  const auto before = inode();
  for (const int value : {1, 2})
    write_bundle(folder / ".", {.programs = {tiny_program(value)}, .archs = {Arch::sm_80}});
  CHECK(inode() == before);
  CHECK(std::distance(fs::directory_iterator{folder.path()}, {}) == 3);
  const jit::Bundle bundle{folder.path()};
  CHECK(bundle.load(bundle.items().at(0).kernel_hash).has_value());
}

TEST_SUITE_END();

}  // namespace kjit::test
