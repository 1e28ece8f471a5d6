#include "jit/build_id.hpp"

#include <elf.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/math.hpp"
#include "core/text.hpp"

namespace kjit::jit {
namespace {

template <class T>
std::optional<T> read_at(const FileDescriptor& file, std::uint64_t offset) {
  T value{};
  if (::pread(file.get(), &value, sizeof value, static_cast<off_t>(offset)) != sizeof value)
    return std::nullopt;
  return value;
}

std::optional<std::string> build_id_in(const FileDescriptor& file, const Elf64_Phdr& notes) {
  for (std::uint64_t offset = notes.p_offset; offset < notes.p_offset + notes.p_filesz;) {
    const auto note = read_at<Elf64_Nhdr>(file, offset);
    if (!note) break;
    offset += sizeof *note + round_up<std::uint64_t>(note->n_namesz, 4);
    if (note->n_type == NT_GNU_BUILD_ID) {
      const auto id = read_at<std::array<char, build_id_digits / 2>>(file, offset);
      if (id) return to_hex({id->data(), id->size()});
    }
    offset += round_up<std::uint64_t>(note->n_descsz, 4);
  }
  return std::nullopt;
}

}  // namespace

std::string read_build_id(const fs::path& library) {
  const FileDescriptor file{::open(library.c_str(), O_RDONLY | O_CLOEXEC)};
  const auto header = read_at<Elf64_Ehdr>(file, 0);
  if (!header || std::memcmp(header->e_ident, ELFMAG, SELFMAG) != 0) {
    fail<Unavailable>("{} is not a readable shared library", quote(library.native()));
  }
  for (std::uint64_t i = 0; i < header->e_phnum; ++i) {
    const auto segment = read_at<Elf64_Phdr>(file, header->e_phoff + i * header->e_phentsize);
    if (!segment || segment->p_type != PT_NOTE) continue;
    if (auto id = build_id_in(file, *segment)) return *id;
  }
  // Linked without an ID: the contents stand in for one.
  return Hasher{}.add(file.read_all(library, std::uint64_t{1} << 30U)).hex().substr(0, build_id_digits);
}

}  // namespace kjit::jit
