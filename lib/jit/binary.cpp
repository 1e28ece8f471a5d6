#include <kjit/jit/binary.hpp>

#include "jit/entry.hpp"
#include "jit/sass.hpp"

namespace kjit {

std::string_view to_string(Origin origin) noexcept {
  switch (origin) {
    case Origin::nvrtc:
      return "nvrtc";
    case Origin::memory:
      return "memory";
    case Origin::bundle:
      return "bundle";
    case Origin::disk:
      return "disk";
  }
  return "unknown";
}

std::string Binary::key() const { return state_->key(); }
Arch Binary::arch() const noexcept { return state_->arch; }
std::span<const KernelResources> Binary::kernels() const noexcept { return state_->kernels; }
std::vector<std::string_view> Binary::cubins() const { return state_->cubins(); }
const std::string& Binary::cubin() const noexcept { return state_->cubin; }
const std::string& Binary::ptx() const noexcept { return state_->ptx; }
const std::string& Binary::log() const noexcept { return state_->log; }
const std::string& Binary::source() const noexcept { return state_->source; }
std::string Binary::sass() const { return jit::disassemble(state_->cubins()); }

}  // namespace kjit
