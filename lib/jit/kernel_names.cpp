#include "jit/kernel_names.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit::jit {
namespace {

constexpr std::size_t longest_name = 4096;

bool same_but_for_spaces(std::string_view a, std::string_view b) {
  return join(split(a, ' '), "") == join(split(b, ' '), "");
}

/// The name, and what is between the brackets after it.
std::pair<std::string, std::string> demangled(const std::string& symbol) {
  const std::unique_ptr<char, void (*)(void*)> signature{
      symbol.starts_with("_Z") ? abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr) : nullptr,
      std::free};
  if (!signature) return {symbol, ""};
  std::string_view whole = signature.get();
  if (whole.starts_with("void ")) whole.remove_prefix(whole.find(' ') + 1);
  std::string_view name = whole;
  for (int depth = 0; name.ends_with(')') || depth > 0;) {
    depth += name.ends_with(')') ? 1 : name.ends_with('(') ? -1 : 0;
    name.remove_suffix(1);
  }
  const std::string_view brackets = whole.substr(name.size());
  return {std::string{name}, std::string{brackets.empty() ? "" : brackets.substr(1, brackets.size() - 2)}};
}

}  // namespace

void require_kernel_name(std::string_view name) {
  const auto fits = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view{"_:<>,()[]*&+-. "}.find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (trim(name).empty() || name.size() > longest_name || !std::ranges::all_of(name, fits))
    fail("expected a kernel's name, such as reduce<float, 256>, got {}", quote(name));
}

std::string readable_name(const std::string& symbol) { return demangled(symbol).first; }
std::string readable_parameters(const std::string& symbol) { return demangled(symbol).second; }

std::optional<std::string> find_symbol(const Entry& entry, std::string_view name) {
  if (std::ranges::count(entry.kernels, name, &KernelResources::name) > 0) return std::string{name};
  for (const auto& [written, symbol] : entry.symbols) {
    if (same_but_for_spaces(written, name)) return symbol;
  }
  std::vector<std::string> found;
  for (const KernelResources& kernel : entry.kernels) {
    if (same_but_for_spaces(readable_name(kernel.name), name)) found.push_back(kernel.name);
  }
  if (found.size() > 1) fail("{} is overloaded; give one of its symbols: {}", quote(name), join(found));
  return found.empty() ? std::nullopt : std::optional{found[0]};
}

}  // namespace kjit::jit
