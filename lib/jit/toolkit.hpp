#pragma once

#include <span>
#include <vector>

#include "core/files.hpp"

namespace kjit::jit {

/// Another place to look, after the usual ones: where NVIDIA's wheels are. Call it before any compile.
void add_toolkit(const fs::path& root);

/// Each of `names` in each folder of LD_LIBRARY_PATH, and then of one toolkit after another.
std::vector<fs::path> find_libraries(std::span<const std::string_view> names);

/// KJIT_NVRTC alone, or else every libnvrtc in that order.
std::vector<fs::path> find_nvrtcs();

/// The folders of the headers that were installed with this libnvrtc, by a toolkit or by NVIDIA's wheels.
std::vector<fs::path> toolkit_include_dirs(const fs::path& nvrtc);

/// KJIT_NVDISASM, or else nvdisasm beside the running program, on PATH or in a toolkit. Throws Unavailable.
fs::path find_nvdisasm();

}  // namespace kjit::jit
