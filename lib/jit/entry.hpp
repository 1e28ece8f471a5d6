#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <kjit/jit/binary.hpp>

#include "core/json.hpp"

namespace kjit::jit {

/// The result of one compile, as the caches hold it.
struct Entry {
  std::string kernel_hash;
  std::string nvrtc_build;
  Arch arch = Arch::sm_90a;
  std::vector<KernelResources> kernels;
  std::string spec;  // JSON for an op, the program's name otherwise
  std::string cubin;
  std::string ptx;
  std::string source;
  std::string log;

  std::string key() const { return kernel_hash + "-" + nvrtc_build; }
};

inline constexpr std::uint64_t max_entry_bytes = std::uint64_t{1} << 30U;

Json to_json(const std::vector<KernelResources>& kernels);

/// The file format of docs/formats.md.
std::string encode(const Entry& entry);

/// Throws InvalidArgument, saying what is wrong, unless `bytes` is whole and unaltered.
Entry decode(std::string_view bytes);

}  // namespace kjit::jit
