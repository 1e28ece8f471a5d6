#include "jit/include_macros.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <unordered_set>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit::jit {
namespace {

constexpr std::string_view has_include = "__has_include";
constexpr std::string_view has_include_next = "__has_include_next";

constexpr std::size_t most_probes = 1024;

// A header that lies past these is left out, and NVRTC reports it.
constexpr std::size_t most_texts = 4096;
constexpr std::size_t longest_text = 1024;

/// Calls `visit(start, word)`.
void for_each_word(std::string_view text, const auto& visit) {
  for (std::size_t start = 0; start < text.size(); ++start) {
    const std::string_view word = word_at(text.substr(start));
    if (!word.empty()) visit(start, word);
    start += word.size();
  }
}

std::size_t find_word(std::string_view text, std::string_view word, std::size_t from = 0) {
  const std::size_t skipped = std::min(word.find_first_not_of('_'), word.size() - 1);  // they are everywhere
  for (;; ++from) {
    from = text.find(word.substr(skipped), from + skipped);
    if (from == std::string_view::npos) return from;
    from -= skipped;
    if (word_at(text.substr(from)) == word && (from == 0 || word_at(text.substr(from - 1, 1)).empty()))
      return from;
  }
}

/// The list in brackets that a text starts with.
struct Brackets {
  explicit Brackets(std::string_view text) {
    const std::size_t open = text.find_first_not_of(" \t");
    if (open == std::string_view::npos || text[open] != '(') return;
    int depth = 0;
    for (std::size_t i = open, item = open + 1; i < text.size() && length == 0; ++i) {
      depth += text[i] == '(' ? 1 : text[i] == ')' ? -1 : 0;
      if (depth > 1 || (depth == 1 && text[i] != ',')) continue;
      items.push_back(trim(text.substr(item, i - item)));
      item = i + 1;
      if (depth == 0) length = item;
    }
  }

  std::size_t length = 0;  // 0 if there is none
  std::vector<std::string_view> items;
};

std::string substituted(std::string_view body, const Brackets& parameters, const Brackets& arguments) {
  std::string text;
  std::size_t copied = 0;
  for_each_word(body, [&](std::size_t start, std::string_view word) {
    const bool variadic = word == "__VA_ARGS__";
    const std::size_t index =
        std::ranges::find(parameters.items, variadic ? "..." : word) - parameters.items.begin();
    if (index >= std::min(parameters.items.size(), arguments.items.size())) return;
    text += body.substr(copied, start - copied);
    copied = start + word.size();
    const std::string argument =
        join(std::span{arguments.items}.subspan(index, variadic ? std::dynamic_extent : 1));
    const bool stringified = trim(text).ends_with('#') && !trim(text).ends_with("##");
    if (stringified) text.erase(text.rfind('#'));
    text += stringified ? '"' + argument + '"' : argument;
  });
  return text.append(body.substr(copied));
}

std::string pasted(std::string text) {
  for (std::size_t mark = text.find("##"); mark != std::string::npos; mark = text.find("##"))
    text = fmt::format("{}{}", trim(std::string_view{text}.substr(0, mark)),
                       trim(std::string_view{text}.substr(mark + 2)));
  return text;
}

}  // namespace

void IncludeMacros::define(std::string_view definition) {
  const std::string_view name = word_at(definition);
  if (name.empty()) return;
  std::vector<std::string_view>& known = definitions_[name];
  if (definition.size() > longest_text || std::ranges::count(known, definition.substr(name.size())) > 0)
    return;
  known.push_back(definition.substr(name.size()));
  in_order_.push_back(definition);
}

void IncludeMacros::find_probes() {
  for (std::size_t i = 0; i < probes_.size(); ++i) {
    for (; probes_[i].searched < in_order_.size(); ++probes_[i].searched) {
      const std::string_view definition = in_order_[probes_[i].searched];
      if (find_word(definition, probes_[i].name) == std::string_view::npos) continue;
      if (std::ranges::count(probes_, word_at(definition), &Probe::name) == 0)
        probes_.push_back({word_at(definition)});
      if (probes_.size() > most_probes) fail("over {} macros lead to __has_include", most_probes);
    }
  }
}

std::set<HeaderName> IncludeMacros::headers_in(const Directive& directive) {
  if (directive.name.starts_with("include"))
    return explore(fmt::format("__has_{}({})", directive.name, plain_text(directive.rest)));
  if (probes_.empty()) probes_ = {{has_include}, {has_include_next}};
  find_probes();
  std::set<HeaderName> headers;
  for (const Probe& probe : probes_) {
    for (std::size_t start = find_word(directive.rest, probe.name); start != std::string_view::npos;
         start = find_word(directive.rest, probe.name, start + 1)) {
      const std::string call = plain_text(directive.rest.substr(start, longest_text));
      headers.merge(explore(call.substr(
          0, probe.name.size() + Brackets{std::string_view{call}.substr(probe.name.size())}.length)));
    }
  }
  return headers;
}

std::set<HeaderName> IncludeMacros::explore(const std::string& start) {
  std::set<HeaderName> headers;
  std::unordered_set<std::string> seen{start};
  for (std::deque<std::string> pending{start}; !pending.empty(); pending.pop_front()) {
    const std::string& text = pending.front();
    for_each_word(text, [&](std::size_t place, std::string_view word) {
      if (word == has_include || word == has_include_next) {
        const Brackets operand{std::string_view{text}.substr(place + word.size())};
        if (const auto name = operand.length > 0 ? header_name(operand.items[0]) : std::nullopt)
          headers.insert({std::string{trim(*name)}, operand.items[0][0] == '"', word == has_include_next});
      }
      if (seen.size() >= most_texts || budget_ == 0) return;
      for (std::string& other : expansions_at(text, place)) {
        if (other.size() > longest_text || budget_ == 0 || !seen.insert(other).second) continue;
        --budget_;
        pending.push_back(std::move(other));
      }
    });
  }
  return headers;
}

std::vector<std::string> IncludeMacros::expansions_at(const std::string& text, std::size_t start) const {
  const std::string_view name = word_at(std::string_view{text}.substr(start));
  const auto found = definitions_.find(name);
  if (found == definitions_.end()) return {};
  const Brackets arguments{std::string_view{text}.substr(start + name.size())};
  std::vector<std::string> texts;
  for (const std::string_view definition : found->second) {
    std::string body = plain_text(definition);
    const bool is_function = definition.starts_with('(');
    if (is_function && arguments.length == 0) continue;
    if (is_function) {
      const Brackets parameters{body};
      body = substituted(trim(std::string_view{body}.substr(parameters.length)), parameters, arguments);
    }
    texts.push_back(
        std::string{text}.replace(start, name.size() + (is_function ? arguments.length : 0), pasted(body)));
  }
  return texts;
}

}  // namespace kjit::jit
