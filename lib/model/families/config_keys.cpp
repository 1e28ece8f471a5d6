#include "model/families/config_keys.hpp"

#include <algorithm>

namespace kjit::models {
namespace {

bool is_note(std::string_view key) {
  static const std::vector<std::string_view> endings = split(
      "author authors by comment comments commit date description hash info licence license metadata name "
      "note notes path repo revision source tag tags timestamp url version",
      ' ');
  return key.starts_with('_') || std::ranges::count(endings, lowercase(key.substr(key.rfind('_') + 1))) > 0;
}

[[noreturn]] void refuse_unknown(const std::string& key) {
  fail("{} is not supported, and may change the result; if it does not, take it out of the file", quote(key));
}

}  // namespace

const Json* Keys::find(std::string_view key) {
  read_.emplace(key);
  const Json* found = object_.find(key);
  if (found == nullptr) found = defaults_.find(key);
  return found == nullptr || found->is_null() ? nullptr : found;
}

const Json& Keys::object(std::string_view key) {
  static const Json empty = Json::Object{};
  const Json* found = find(key);
  if (found != nullptr) blaming(key, [&] { found->object(); });
  return found != nullptr ? *found : empty;
}

int Keys::count(std::string_view key, int most, std::optional<int> usual) {
  const int value = get(key, usual);
  ops::require_range(key, value, 1, most);
  return value;
}

std::string Keys::word(std::string_view key, std::string_view usual) {
  const Json* found = find(key);
  return found == nullptr ? std::string{usual}
                          : blaming(key, [&] { return lowercase(trim(found->string())); });
}

void Keys::refuse(std::string_view key) {
  const Json* found = find(key);
  if (found != nullptr && *found != Json{Json::Object{}}) fail("{} is not supported", key);
}

void Keys::pass_over(std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) read_.emplace(key);
}

void Keys::pass_over_words(std::string_view keys) {
  for (const std::string_view key : split(keys, ' ')) read_.emplace(key);
}

void Keys::pass_over_at(const Json::Object& values) {
  for (const auto& [key, value] : values) {
    if (const Json* found = object_.find(key); found != nullptr && *found == value) read_.insert(key);
  }
}

std::vector<std::string> Keys::unread() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : object_.object()) {
    if (!value.is_null() && !read_.contains(key)) keys.push_back(key);
  }
  return keys;
}

void Keys::finish(std::vector<std::string>& ignored, std::string_view prefix) const {
  for (const std::string& key : unread()) {
    const std::string name = std::string{prefix} + key;
    if (!is_note(key)) refuse_unknown(name);
    ignored.push_back(quote(name));
  }
}

void Keys::finish() const {
  if (const std::vector<std::string> keys = unread(); !keys.empty()) refuse_unknown(keys[0]);
}

}  // namespace kjit::models
