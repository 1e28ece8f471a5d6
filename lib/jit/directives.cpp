#include "jit/directives.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace kjit::jit {
namespace {

bool is_blank(char letter) { return letter == ' ' || letter == '\t' || letter == '\f' || letter == '\v'; }

/// The length of the block comment or the line continuation that `text` starts with, or 0.
std::size_t gap_at(std::string_view text) {
  if (text.starts_with("\\\n")) return 2;
  return text.starts_with("/*") ? std::min(text.find("*/", 2), text.size() - 2) + 2 : 0;
}

std::string_view after_blanks(std::string_view text) {
  for (;;) {
    while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
    if (gap_at(text) == 0) return text;
    text.remove_prefix(gap_at(text));
  }
}

/// Up to the line's end or its `//`.
std::string_view logical_line(std::string_view text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  if (!line.ends_with('\\') && line.find('/') == std::string_view::npos) return line;
  std::size_t end = 0;
  for (bool quoted = false; end < text.size() && text[end] != '\n';) {
    const char letter = text[end];
    quoted ^= letter == '"';
    const bool may_begin_gap = letter == '\\' || (letter == '/' && !quoted);
    if (may_begin_gap && text.substr(end).starts_with("//")) break;
    end += std::max<std::size_t>(may_begin_gap ? gap_at(text.substr(end)) : 0, 1);
  }
  return text.substr(0, end);
}

bool may_start_line(std::string_view before) {
  while (!before.empty() && is_blank(before.back())) before.remove_suffix(1);
  return before.empty() || before.ends_with('\n') || before.ends_with("*/");
}

}  // namespace

std::vector<Directive> directives_of(std::string_view source) {
  std::vector<Directive> found;
  for (auto hash = source.find('#'); hash != std::string_view::npos; hash = source.find('#', hash + 1)) {
    if (!may_start_line(source.substr(0, hash))) continue;
    const std::string_view text = after_blanks(source.substr(hash + 1));
    const std::string_view name = word_at(text);
    const std::string_view rest = after_blanks(text.substr(name.size()));
    const std::optional<std::string_view> header = header_name(rest);
    found.push_back({name, header ? rest.substr(0, header->size() + 2) : logical_line(rest)});
    hash = rest.data() + found.back().rest.size() - source.data() - 1;
  }
  return found;
}

std::string plain_text(std::string_view rest) {
  std::string text;
  for (bool quoted = false; !rest.empty();) {
    quoted ^= rest[0] == '"';
    const std::size_t gap = quoted && rest[0] == '/' ? 0 : gap_at(rest);
    if (rest[0] != '\\' || gap == 0) text += gap == 0 ? rest[0] : ' ';
    rest.remove_prefix(std::max<std::size_t>(gap, 1));
  }
  return std::string{trim(text)};
}

std::string_view word_at(std::string_view text) {
  return {text.begin(), std::ranges::find_if_not(text, [](char letter) {
            return (letter >= '0' && letter <= '9') || (letter >= 'A' && letter <= 'Z') ||
                   (letter >= 'a' && letter <= 'z') || letter == '_';
          })};
}

std::optional<std::string_view> header_name(std::string_view text) {
  if (!text.starts_with('"') && !text.starts_with('<')) return std::nullopt;
  const auto end = text.substr(0, text.find('\n')).find(text[0] == '<' ? '>' : '"', 1);
  if (end == std::string_view::npos) return std::nullopt;
  return text.substr(1, end - 1);
}

}  // namespace kjit::jit
