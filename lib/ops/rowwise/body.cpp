#include "ops/rowwise/body.hpp"

#include <algorithm>

#include "jit/tokens.hpp"

namespace kjit::ops {
namespace {

using Tokens = std::span<const std::string_view>;

bool is_among(std::string_view token, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, token) > 0;
}

/// Whether each element gets to a token exactly once. Otherwise a reduction would leave some of its terms
/// out.
bool is_always_reached(Tokens tokens, std::size_t place) {
  bool conditional = false;
  bool returning = false;
  for (std::size_t i = 0; i < place; ++i) {
    const std::string_view token = tokens[i];
    if (jit::opens(token)) {
      const std::size_t end = jit::closing_of(tokens, i);
      if (end > place && token == "{") return false;
      if (end > place) continue;
      const bool is_block = token == "{" && is_among(tokens[end - 1], {";", "}"});
      if (is_block && conditional && std::ranges::count(tokens.subspan(i, end - i), "return") > 0)
        return false;
      conditional = conditional && !is_block;
      i = end;
    }
    if (token == "goto" || (token == ";" && returning)) return false;
    returning = returning || token == "return";
    conditional =
        token != ";" &&
        (conditional || is_among(token, {"?", "&&", "||", "and", "or", "else", "for", "while", "do"}) ||
         (is_among(token, {"if", "switch"}) && jit::closing_of(tokens, i + 1) < place));
  }
  return !conditional;
}

}  // namespace

RowBody::RowBody(const RowwiseSpec& spec) : tables{spec.inputs}, numbered{spec.body} {
  const std::vector<std::string_view> tokens = jit::tokens_of(spec.body);
  std::map<std::size_t, std::size_t> calls;  // by where they end
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const std::string_view next = i + 1 < tokens.size() ? tokens[i + 1] : "";
    if (next != "[" && next != "(" && next != ".") operands.insert(tables.extract(std::string{tokens[i]}));
    if (next != "(" || std::ranges::count(reduction_names, tokens[i]) == 0) continue;
    if (calls.size() == device::max_reductions)
      fail("body: it may have {} reductions", int{device::max_reductions});
    if (!is_always_reached(tokens, i)) {
      fail<CompileError>(
          "body({}): error: every element must reach {} once, so put it in a statement of its own, under no "
          "condition or loop and ahead of any return",
          1 + std::count(spec.body.data(), tokens[i].data(), '\n'), tokens[i]);
    }
    calls[jit::closing_of(tokens, i + 1)] = i;
  }
  for (const auto& [end, start] : calls)
    reductions.push_back(
        device::Reduction(std::ranges::find(reduction_names, tokens[start]) - reduction_names.begin()));
  std::size_t number = calls.size();
  for (auto call = calls.rbegin(); call != calls.rend(); ++call)
    numbered.insert(tokens[call->first].data() - spec.body.data(), fmt::format(", {}", --number));
}

jit::SnippetFunction RowBody::function(const RowwiseSpec& spec) const {
  std::size_t place = reductions.size();
  std::string before = fmt::format(
      "[[maybe_unused]] constexpr int width = {}; float kjit_values[{}] = {{}}; "
      "const auto kjit_reduce = [&](float term, int number) {{ return kjit_values[number] = term, "
      "kjit_known[number]; }};",
      spec.width, reductions.size() + 1 + spec.outputs.size());
  for (const std::string_view name : reduction_names)
    before += fmt::format(" [[maybe_unused]] const auto& {} = kjit_reduce;", name);
  for (const auto& operand : operands)
    before += fmt::format(" float {} = kjit_known[{}];", operand.first, place++);
  for (std::size_t result = reductions.size(); const auto& output : spec.outputs)
    before += fmt::format(" float& {} = kjit_values[{}];", output.first, ++result);
  return {"Body",
          "body",
          "float",
          fmt::format("int kjit_wanted, int row, int column, kjit::device::Array<float, {}> kjit_known",
                      std::max<std::size_t>(place, 1)),
          numbered,
          tables,
          before,
          fmt::format("kjit_values[{}] = kjit_result; return kjit_values[kjit_wanted];", reductions.size())};
}

}  // namespace kjit::ops
