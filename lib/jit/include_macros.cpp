#include "jit/include_macros.hpp"

#include <algorithm>
#include <cctype>

#include "core/text.hpp"

namespace kjit::jit {
namespace {

// Macros may refer to each other in a circle. What lies past these is left for NVRTC to report.
constexpr std::size_t most_texts = 4096;
constexpr std::size_t longest_text = 512;

bool is_in_word(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

std::string_view word_at(std::string_view text) {
  return {text.begin(), std::ranges::find_if_not(text, is_in_word)};
}

}  // namespace

void IncludeMacros::note_definition(std::string_view line) {
  line = trim(trim(line).substr(1));
  if (word_at(line) != "define") return;
  line = trim(line.substr(word_at(line).size()));
  const std::string_view name = word_at(line);
  if (line.substr(name.size()).starts_with('(')) return;
  const std::vector<std::string_view> words = split(trim(line.substr(name.size())), ' ');
  if (words.empty() || words[0].size() > longest_text) return;
  definitions_[std::string{name}].emplace_back(words[0]);
}

void IncludeMacros::note_use(std::string_view operand) { uses_.emplace(word_at(operand)); }

std::set<std::string> IncludeMacros::expansions() const {
  std::set<std::string> seen = uses_;
  std::vector<std::string> pending{uses_.begin(), uses_.end()};
  const auto replace = [&](const std::string& text, std::size_t start, const std::string& word) {
    const auto found = definitions_.find(word);
    if (found == definitions_.end()) return;
    for (const std::string& value : found->second) {
      const std::string other = std::string{text}.replace(start, word.size(), value);
      if (other.size() <= longest_text && seen.size() < most_texts && seen.insert(other).second)
        pending.push_back(other);
    }
  };
  while (!pending.empty()) {
    const std::string text = std::move(pending.back());
    pending.pop_back();
    for (std::size_t start = 0; start < text.size(); ++start) {
      const std::string word{word_at(std::string_view{text}.substr(start))};
      replace(text, start, word);
      start += word.size();
    }
  }
  return seen;
}

}  // namespace kjit::jit
