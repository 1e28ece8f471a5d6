#include "jit/kernel_info.hpp"

#include <algorithm>
#include <charconv>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit::jit {
namespace {

/// The number at the start of `text`, or 0.
int number_at(std::string_view text) {
  int value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

/// The number in front of the first `label`, or 0: 12 for " registers" in "Used 12 registers".
int number_before(std::string_view text, std::string_view label) {
  const auto end = text.find(label);
  if (end == std::string_view::npos) return 0;
  return number_at(text.substr(text.rfind(' ', end - 1) + 1));
}

/// Reads ".param .u64 .ptr .align 1 k_param_0" or ".param .align 8 .b8 k_param_1[16]".
Parameter parse_parameter(std::string_view declaration) {
  if (const auto bracket = declaration.find('['); bracket != std::string_view::npos) {
    return {Parameter::Kind::bytes, static_cast<std::size_t>(number_at(declaration.substr(bracket + 1)))};
  }
  const std::string_view type = split(trim(declaration), ' ').at(1);
  const auto kind = type[1] == 'f'   ? Parameter::Kind::floating
                    : type[1] == 'b' ? Parameter::Kind::bytes
                                     : Parameter::Kind::integer;
  return {kind, static_cast<std::size_t>(number_at(type.substr(2)) / 8)};
}

}  // namespace

std::vector<KernelResources> parse_resources(std::string_view log) {
  constexpr std::string_view marker = "Compiling entry function '";
  std::vector<KernelResources> kernels;
  for (auto start = log.find(marker); start != std::string_view::npos;) {
    start += marker.size();
    const auto next = log.find(marker, start);
    const std::string_view report = log.substr(start, next - start);
    kernels.push_back({.name = std::string{report.substr(0, report.find('\''))},
                       .registers = number_before(report, " registers"),
                       .shared_bytes = number_before(report, " bytes smem"),
                       .stack_bytes = number_before(report, " bytes stack frame"),
                       .spill_bytes = number_before(report, " bytes spill stores") +
                                      number_before(report, " bytes spill loads")});
    start = next;
  }
  std::ranges::sort(kernels, {}, &KernelResources::name);
  return kernels;
}

std::optional<std::vector<Parameter>> parse_parameters(std::string_view ptx, std::string_view name) {
  const std::string head = fmt::format(".entry {}(", name);
  auto start = ptx.find(head);
  if (start == std::string_view::npos) return std::nullopt;
  start += head.size();

  std::vector<Parameter> parameters;
  for (const std::string_view declaration :
       split(trim(ptx.substr(start, ptx.find(')', start) - start)), ',')) {
    parameters.push_back(parse_parameter(declaration));
  }
  return parameters;
}

}  // namespace kjit::jit
