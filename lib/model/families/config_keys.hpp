#pragma once

#include <set>

#include "core/text.hpp"
#include "ops/spec_checks.hpp"
#include "ops/spec_json.hpp"

namespace kjit::models {

/// One object of a model's JSON files. It notes which keys were asked for, so that none is ignored silently.
class Keys {
 public:
  explicit Keys(const Json& object) : object_{object} {}

  /// For keys that are left out. A null does not take its default.
  void set_defaults(Json::Object defaults) { defaults_ = std::move(defaults); }
  bool has_default(std::string_view key) const { return defaults_.find(key) != nullptr; }

  bool is_default(std::string_view key) const { return object_.find(key) == nullptr; }

  /// Null counts as absent.
  const Json* find(std::string_view key);

  /// An empty one if it is absent.
  const Json& object(std::string_view key);

  template <class T>
  std::optional<T> maybe(std::string_view key) {
    std::optional<T> value;
    if (const Json* found = find(key)) blaming(key, [&] { ops::read_field(*found, value); });
    return value;
  }

  template <class T>
  T get(std::string_view key, std::optional<T> usual = {}) {
    const std::optional<T> value = maybe<T>(key);
    if (!value && !usual) fail("{} is missing", key);
    return value ? *value : *usual;
  }

  int count(std::string_view key, int most, std::optional<int> usual = {});
  std::string word(std::string_view key, std::string_view usual);

  /// Throws if the key is there and not empty.
  void refuse(std::string_view key);

  /// These change nothing that kjit computes.
  void pass_over(std::initializer_list<std::string_view> keys);
  void pass_over_words(std::string_view keys);

  /// Likewise, as long as they have these values.
  void pass_over_at(const Json::Object& values);

  /// The keys that nobody has asked for.
  std::vector<std::string> unread() const;

  /// Throws for any of those that may change the result. The others, whose names are those of notes, are
  /// added to `ignored`, quoted for a warning.
  void finish(std::vector<std::string>& ignored, std::string_view prefix = "") const;

  /// Throws for any.
  void finish() const;

 private:
  const Json& object_;
  Json defaults_ = Json::Object{};
  std::set<std::string, std::less<>> read_;
};

}  // namespace kjit::models
