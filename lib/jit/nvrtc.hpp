#pragma once

#include <string>

#include "core/files.hpp"
#include "jit/unit.hpp"

namespace kjit::jit {

struct NvrtcOutput {
  std::string cubin;
  std::string ptx;
  std::string log;
};

/// The process's one NVRTC. It is located on first use and loaded only when something must be compiled.
/// Each function throws Unavailable if there is none.
namespace nvrtc {

const fs::path& path();
const std::string& build_id();

/// "major.minor". Loads the library.
std::string version();

NvrtcOutput compile(const Unit& unit);

}  // namespace nvrtc
}  // namespace kjit::jit
