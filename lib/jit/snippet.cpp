#include "jit/snippet.hpp"

#include <algorithm>

#include "core/access.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/directives.hpp"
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

/// It calls nothing but its tensors, so on other types it either compiles or plainly does not.
bool is_arithmetic(std::string_view snippet, const TensorTypes& inputs) {
  const std::vector<std::string_view> tokens = tokens_of(snippet);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const bool is_called = i + 1 < tokens.size() && tokens[i + 1] == "(";
    const bool fits = word_at(tokens[i]).empty()
                          ? std::string_view{"+-*/()[],"}.find(tokens[i]) != std::string_view::npos
                      : is_called ? inputs.contains(std::string{tokens[i]})
                                  : tokens[i] != "return" && tokens[i] != "sizeof";
    if (!fits) return false;
  }
  return true;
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
  std::string tensors = "    using namespace kjit::device::for_snippets;\n#line 1 \"inputs\"\n";
  int reads = 0;
  for (int place = 0; const auto& [input, dtype] : inputs) {
    if (mentions(snippet, input)) {
      tensors += fmt::format("    const kjit::device::Input<{}> {}{{kjit_tensors, {}}};\n",
                             device_type(dtype), input, place);
      reads |= 1 << place;
    }
    ++place;
  }
  // What follows counts as its last line, since a snippet that is cut short fails there.
  const std::string marked = fmt::format("\n#line 1 \"{0}\"\n{1}\n\n#line {2} \"{0}\"\n", field, snippet,
                                         line_at(snippet, snippet.data() + snippet.size()));
  std::string on_other_types = "return 0;";
  if (is_arithmetic(snippet, inputs) && before.empty())
    on_other_types = fmt::format("if constexpr (requires {{ ({0}); }}) return ({0}); else return 0;", marked);

  // The snippet has a lambda to itself, so its names may hide any others.
  detail::Access::state_to_change(config)[std::string{name}] = {
      fmt::format("using {0} = {0}Snippet;", name),
      fmt::format(
          R"(struct {name}Snippet {{
  KJIT_CONSTANT int reads = {reads};

  static __forceinline__ {result} apply(const kjit::device::SnippetTensors& kjit_tensors, {parameters}) {{
{tensors}    {before}
#pragma nv_diagnostic push
#pragma nv_diag_error implicit_return_from_non_void_function, no_value_returned_in_non_void_function
    const {result} kjit_result = [&]() __attribute__((always_inline)) -> {result} {{ {start}{marked}; }}();
#pragma nv_diagnostic pop
#line 1 "after {field}"
    {after}
  }}
{generic}}};

)",
          fmt::arg("name", name), fmt::arg("reads", reads), fmt::arg("result", result),
          fmt::arg("parameters", parameters), fmt::arg("tensors", tensors), fmt::arg("before", before),
          fmt::arg("start", is_statements(tokens_of(snippet)) ? "" : "return"), fmt::arg("marked", marked),
          fmt::arg("field", field), fmt::arg("after", after),
          fmt::arg("generic",
                   generic_parameters.empty()
                       ? ""
                       : fmt::format("\n  static auto apply_generic(const kjit::device::SnippetTensors& "
                                     "kjit_tensors, {}) {{\n{}    {}\n  }}\n",
                                     generic_parameters, tensors, on_other_types)))};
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
