#include "model/formats/pattern.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit::models {
namespace {

constexpr std::uint32_t most_steps = 100'000;

PCRE2_SPTR bytes_of(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data());
}

[[noreturn]] void refuse_pattern(std::string_view text, int error) {
  std::array<char, 256> reason{};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(reason.data()), reason.size());
  fail("the pattern {} is not supported: {}", quote(text), reason.data());
}

/// Python reads `{,3}` as a count, which older releases of PCRE2 take for text.
std::string with_least_counts(std::string_view text) {
  std::string spelt;
  bool in_class = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    spelt += text[i];
    if (text[i] == '\\') {
      spelt += text.substr(++i, 1);
    } else if (text[i] == '[' || text[i] == ']') {
      in_class = text[i] == '[';
    } else if (!in_class && text.substr(i).starts_with("{,")) {
      spelt += '0';
    }
  }
  return spelt;
}

}  // namespace

Pattern::Pattern(std::string_view text, Place place) : text_{text} {
  const std::string spelt = with_least_counts(text);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(bytes_of(spelt), spelt.size(), PCRE2_ALT_BSUX | (place == at_start ? PCRE2_ANCHORED : 0),
                    &error, &offset, nullptr);
  if (code == nullptr) refuse_pattern(text, error);
  code_ = std::shared_ptr<pcre2_code>{code, pcre2_code_free};
}

bool Pattern::matches(std::string_view name) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> found{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> limits{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
  if (!found || !limits) throw std::bad_alloc{};
  pcre2_set_match_limit(limits.get(), most_steps);
  const int result = pcre2_match(static_cast<const pcre2_code*>(code_.get()), bytes_of(name), name.size(), 0,
                                 0, found.get(), limits.get());
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) refuse_pattern(text_, result);
  return result >= 0;
}

}  // namespace kjit::models
