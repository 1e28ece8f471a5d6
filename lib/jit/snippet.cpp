#include "jit/snippet.hpp"

#include <algorithm>

#include "core/access.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/tokens.hpp"

namespace kjit::jit {
namespace {

std::ptrdiff_t line_at(std::string_view text, const char* place) {
  return 1 + std::count(text.data(), place, '\n');
}

void require_contained(std::string_view field, std::string_view text,
                       std::span<const std::string_view> tokens) {
  const auto refuse = [&](std::string_view token, std::string_view why) {
    fail<CompileError>("{}({}): error: {} {}", field, line_at(text, token.data()), quote(token), why);
  };
  std::vector<std::string_view> open;
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const std::string_view token = tokens[i];
    if (token == "/*") refuse(token, "is never closed");
    if (token == "#" && (i + 1 == tokens.size() || tokens[i + 1] != "pragma"))
      refuse(token, "starts a directive, and a snippet takes only #pragma");
    if (opens(token)) open.push_back(token);
    if (!closes(token)) continue;
    if (open.empty()) refuse(token, "closes nothing");
    if (std::string_view{"([{"}.find(open.back()) != std::string_view{")]}"}.find(token)) break;
    open.pop_back();
  }
  if (!open.empty()) refuse(open.back(), "is never closed");
}

/// An expression may hold a lambda that returns, but a statement ends outside all brackets.
bool is_statements(std::span<const std::string_view> tokens) {
  if (tokens[0] == "return") return true;
  if (tokens.back() == "}" && std::ranges::count(tokens, "return") > 0) return true;
  for (std::size_t i = 0; i + 1 < tokens.size(); i = 1 + (opens(tokens[i]) ? closing_of(tokens, i) : i)) {
    if (tokens[i] == ";" || tokens[i] == "return") return true;
  }
  return false;
}

}  // namespace

std::string checked_snippet(std::string_view field, std::string_view text) {
  if (text.size() > max_snippet_bytes)
    fail("{}: it may have {}, got {}", field, format_bytes(max_snippet_bytes), format_bytes(text.size()));
  if (text.find('\0') != std::string_view::npos) fail("{}: it holds a NUL byte", field);
  std::string clean{text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text};
  std::erase(clean, '\r');
  clean.erase(clean.find_last_not_of(" \t\n") + 1);
  const std::vector<std::string_view> tokens = tokens_of(clean);
  require_contained(field, clean, tokens);
  return tokens.empty() ? "" : clean;
}

bool mentions(std::string_view snippet, std::string_view name) {
  return std::ranges::count(tokens_of(snippet), name) > 0;
}

void SnippetFunction::add_to(Config& config) const {
  std::string tensors;
  for (int place = 0; const auto& [input, dtype] : inputs) {
    if (mentions(snippet, input))
      tensors += fmt::format("    const kjit::device::Input<{}> {}{{kjit_tensors, {}}};\n",
                             device_type(dtype), input, place);
    ++place;
  }
  // The snippet has a lambda to itself, so its names may hide any others.
  const std::string mark =
      fmt::format("\n\n#line {} \"{}\"\n", line_at(snippet, snippet.data() + snippet.size()), field);
  const std::string body = fmt::format(
      "{}\n#line 1 \"{}\"\n{}{};", is_statements(tokens_of(snippet)) ? "" : " return", field, snippet, mark);
  detail::Access::state_to_change(config)[std::string{name}] = {
      fmt::format("using {0} = {0}Snippet;", name),
      fmt::format(R"(struct {name}Snippet {{
  KJIT_CONSTANT bool reads = {reads};

  static __forceinline__ {result} apply(const kjit::device::SnippetTensors& kjit_tensors, {parameters}) {{
    using namespace kjit::device::for_snippets;
#line 1 "inputs"
{tensors}    {before}
#pragma nv_diagnostic push
#pragma nv_diag_error implicit_return_from_non_void_function, no_value_returned_in_non_void_function
    const {result} kjit_result = [&]() __attribute__((always_inline)) -> {result} {{{body} }}();
#pragma nv_diagnostic pop
#line 1 "after {field}"
    {after}
  }}
}};

)",
                  fmt::arg("name", name), fmt::arg("reads", !tensors.empty()), fmt::arg("result", result),
                  fmt::arg("parameters", parameters), fmt::arg("tensors", tensors),
                  fmt::arg("before", before), fmt::arg("body", body), fmt::arg("field", field),
                  fmt::arg("after", after))};
}

std::string device_type(DType dtype) {
  return dtype == DType::boolean ? "bool" : fmt::format("kjit::device::{}", to_string(dtype));
}

void set_types(Config& config, std::string_view name, std::span<const DType> dtypes) {
  std::vector<std::string> types(dtypes.size());
  std::ranges::transform(dtypes, types.begin(), device_type);
  detail::Access::state_to_change(config)[std::string{name}] = {
      fmt::format("using {} = kjit::device::Types<{}>;", name, join(types))};
}

}  // namespace kjit::jit
