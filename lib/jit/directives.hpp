// Finds a source's preprocessor directives. It evaluates nothing, and what merely looks like one counts too.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kjit::jit {

/// Both are parts of the source.
struct Directive {
  std::string_view name;  // "include"
  std::string_view rest;  // from its next token on, with any comments and continued lines
};

std::vector<Directive> directives_of(std::string_view source);

/// Without comments and line continuations.
std::string plain_text(std::string_view rest);

/// The identifier or number that `text` starts with, which may be empty.
std::string_view word_at(std::string_view text);

/// The name in the `"name"` or `<name>` that `text` starts with, as a part of it.
std::optional<std::string_view> header_name(std::string_view text);

}  // namespace kjit::jit
