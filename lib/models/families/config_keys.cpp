#include "models/families/config_keys.hpp"

namespace kjit::models {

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

}  // namespace kjit::models
