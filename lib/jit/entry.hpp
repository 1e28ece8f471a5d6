#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <kjit/jit/binary.hpp>

#include "core/json.hpp"

namespace kjit::jit {

/// The result of one compile, as the caches hold it.
struct Entry {
  struct Part {
    std::string cubin;
    std::vector<std::string> kernels{};
  };

  std::string kernel_hash;
  std::string nvrtc_build;  // with any headers that came with it
  Arch arch = Arch::sm_90a;
  std::vector<KernelResources> kernels;
  std::string spec;  // JSON for an op, the program's name otherwise
  std::string cubin;
  std::string ptx;
  std::string source;
  std::string log;
  std::vector<Part> later_parts;               // `cubin` has the other kernels
  std::map<std::string, std::string> symbols;  // of Program::kernels

  std::string key() const { return kernel_hash + "-" + nvrtc_build; }
  std::vector<std::string_view> cubins() const;

  /// The place among those of the one with this kernel.
  std::size_t cubin_of(const std::string& symbol) const;
};

inline constexpr std::uint64_t max_entry_bytes = std::uint64_t{1} << 30U;

Json to_json(const std::vector<KernelResources>& kernels);

/// The file format of docs/formats.md.
std::string encode(const Entry& entry);

/// Throws InvalidArgument, saying what is wrong, unless `bytes` is whole and unaltered.
Entry decode(std::string_view bytes);

}  // namespace kjit::jit
