#pragma once

#include <string>

#include "core/files.hpp"

namespace kjit::jit {

inline constexpr std::size_t build_id_digits = 12;

/// What tells one build of a shared library from another: its GNU build ID, read without loading it.
std::string read_build_id(const fs::path& library);

}  // namespace kjit::jit
