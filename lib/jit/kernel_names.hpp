// Kernels by the names that C++ has for them.
#pragma once

#include <optional>

#include "jit/entry.hpp"

namespace kjit::jit {

/// Throws unless it can be a name such as `reduce<float, 256>`, and nothing more: NVRTC writes it into
/// source.
void require_kernel_name(std::string_view name);

/// "reduce<float, 256>" for that kernel's symbol.
std::string readable_name(const std::string& symbol);

/// Their types. Empty unless the symbol is mangled.
std::string readable_parameters(const std::string& symbol);

/// The symbol of the kernel with this symbol or name, if the entry has one.
std::optional<std::string> find_symbol(const Entry& entry, std::string_view name);

}  // namespace kjit::jit
