#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kjit {

std::string lowercase(std::string_view text);
std::string_view trim(std::string_view text);

/// The non-empty pieces between separators.
std::vector<std::string_view> split(std::string_view text, char separator);

template <class Strings>
std::string join(const Strings& pieces, std::string_view separator = ", ") {
  std::string joined;
  std::string_view between;
  for (const auto& piece : pieces) {
    joined.append(between).append(piece);
    between = separator;
  }
  return joined;
}

/// A user's text made safe for a one-line message: in quotes, escaped and cut short.
std::string quote(std::string_view text);

/// `value` as an integer, if it is one exactly.
std::optional<std::int64_t> exact_integer(double value);

/// A count as people type it: "4096", "1e4" or "2.0".
std::int64_t parse_count(std::string_view text);

/// A size as people type it: "1e9", "512M", "2 GiB". K, M, G and T are powers of 1024.
std::uint64_t parse_bytes(std::string_view text);
std::string format_bytes(std::uint64_t bytes);

/// An environment variable, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

/// Whether an environment variable says 1, true, yes or on. Throws unless it says that, the opposite, or
/// nothing.
bool environment_flag(const char* name);

}  // namespace kjit
