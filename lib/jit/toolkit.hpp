#pragma once

#include <optional>

#include "core/files.hpp"

namespace kjit::jit {

/// Another place to look, after the usual ones: where NVIDIA's wheels are. Call it before any compile.
void add_toolkit(const fs::path& root);

/// The first of `names` in the first folder of LD_LIBRARY_PATH or of a toolkit that has one.
std::optional<fs::path> find_library(std::initializer_list<std::string_view> names);

/// KJIT_NVRTC, or else the newest libnvrtc in the first folder that has one. Throws Unavailable.
fs::path find_nvrtc();

/// KJIT_NVDISASM, or else nvdisasm beside the running program, on PATH or in a toolkit. Throws Unavailable.
fs::path find_nvdisasm();

}  // namespace kjit::jit
