#include "jit/parts.hpp"

#include <algorithm>

#include "core/parallel.hpp"
#include "jit/kernel_info.hpp"

namespace kjit::jit {
namespace {

/// Each keeps its lines' numbers.
std::vector<Unit> parts_of(const Unit& whole) {
  constexpr std::string_view mark = "\nKJIT_PART\n";
  const std::string& text = whole.files[0].text();
  const std::size_t first = text.find(mark);
  if (whole.arch != Arch::sm_90a || first == std::string::npos) return {whole};
  std::vector<Unit> parts;
  for (std::size_t start = first; start != std::string::npos;) {
    const std::size_t end = text.find(mark, start + 1);
    const std::string skipped(std::count(&text[first], &text[start], '\n'), '\n');
    parts.emplace_back(whole).files[0].respelt =
        text.substr(0, first) + skipped + text.substr(start, end - start);
    start = end;
  }
  return parts;
}

}  // namespace

Entry compile_in_parts(const Nvrtc& nvrtc, const Unit& unit) {
  Entry entry{.arch = unit.arch};
  for (NvrtcOutput& part :
       parallel_map(parts_of(unit), [&](const Unit& one) { return nvrtc.compile(one); })) {
    entry.ptx += part.ptx;
    entry.log += part.log;
    entry.symbols.merge(part.symbols);
    if (entry.cubin.empty()) {
      entry.cubin = std::move(part.cubin);
      continue;
    }
    Entry::Part& later = entry.later_parts.emplace_back(Entry::Part{std::move(part.cubin)});
    for (KernelResources& kernel : parse_resources(part.log)) later.kernels.push_back(std::move(kernel.name));
  }
  entry.kernels = parse_resources(entry.log);
  return entry;
}

}  // namespace kjit::jit
