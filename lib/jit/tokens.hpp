// Enough of C++'s lexing to find names and brackets in source.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace kjit::jit {

/// Words, numbers, quoted literals, "&&", "||", "::" and single signs, as views of `source`. Comments are
/// left out, but for one that never ends, whose token is "/*".
std::vector<std::string_view> tokens_of(std::string_view source);

bool is_identifier(std::string_view text);

inline bool opens(std::string_view token) { return token == "(" || token == "[" || token == "{"; }
inline bool closes(std::string_view token) { return token == ")" || token == "]" || token == "}"; }

/// The place of the bracket that closes the one at `open`, or the count of tokens.
std::size_t closing_of(std::span<const std::string_view> tokens, std::size_t open);

}  // namespace kjit::jit
