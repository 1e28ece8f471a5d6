#include "jit/tokens.hpp"

#include <algorithm>

#include "jit/directives.hpp"

namespace kjit::jit {
namespace {

bool starts_with_digit(std::string_view text) { return !text.empty() && text[0] >= '0' && text[0] <= '9'; }

/// Up to the closing quote, or to the line's end if there is none.
std::size_t literal_size(std::string_view text) {
  std::size_t end = 1;
  while (end < text.size() && text[end] != text[0] && text[end] != '\n') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

std::size_t token_size(std::string_view text) {
  if (text[0] == '"' || text[0] == '\'') return literal_size(text);
  if (text.starts_with("&&") || text.starts_with("||") || text.starts_with("::")) return 2;
  std::size_t size = word_at(text).size();
  while (starts_with_digit(text) && size < text.size() && (text[size] == '.' || text[size] == '\''))
    size += 1 + word_at(text.substr(size + 1)).size();
  return std::max<std::size_t>(size, 1);
}

}  // namespace

std::vector<std::string_view> tokens_of(std::string_view source) {
  std::vector<std::string_view> tokens;
  while (!source.empty()) {
    std::size_t size = 1;
    if (source.starts_with("//")) {
      size = std::min(source.find('\n'), source.size());
    } else if (source.starts_with("/*")) {
      const std::size_t end = source.find("*/", 2);
      if (end == std::string_view::npos) tokens.push_back(source.substr(0, 2));
      size = std::min(end, source.size() - 2) + 2;
    } else if (std::string_view{" \t\n\r\f\v"}.find(source[0]) == std::string_view::npos) {
      size = token_size(source);
      tokens.push_back(source.substr(0, size));
    }
    source.remove_prefix(size);
  }
  return tokens;
}

bool is_identifier(std::string_view text) {
  return !text.empty() && word_at(text) == text && !starts_with_digit(text);
}

std::size_t closing_of(std::span<const std::string_view> tokens, std::size_t open) {
  int depth = 0;
  for (std::size_t i = open; i < tokens.size(); ++i) {
    depth += opens(tokens[i]) ? 1 : closes(tokens[i]) ? -1 : 0;
    if (depth == 0) return i;
  }
  return tokens.size();
}

}  // namespace kjit::jit
