#include "core/json.hpp"

#include <nlohmann/json.hpp>

#include <limits>
#include <set>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit {

/// Carries values between Json and nlohmann/json: its parser calls the SAX methods, and `convert` feeds its
/// writer.
class JsonBridge {
 public:
  /// Parsing stops once the outermost object's member `last` is complete.
  explicit JsonBridge(std::optional<std::string_view> last = {}) : last_{last} {}

  bool null() { return add({}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) {
    return value > std::numeric_limits<std::int64_t>::max() ? add(static_cast<double>(value)) : add(value);
  }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(Json::Object{}); }
  bool start_array(std::size_t /*size*/) { return open(Json::Array{}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& name) {
    if (!open_.back().keys.insert(name).second) fail("the key {} appears twice", quote(name));
    std::get<Json::Object>(open_.back().container.value_).emplace_back(std::move(name), Json{});
    return true;
  }

  static bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                          const std::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.parse_error.101] parse error at ..."
    fail("not valid JSON: {}", message.substr(message.find("] ") + 2, 300));
  }

  Json take() { return std::move(open_.empty() ? root_ : open_[0].container); }

  static nlohmann::ordered_json convert(const Json& json) {
    return std::visit(
        []<class T>(const T& value) -> nlohmann::ordered_json {
          if constexpr (std::same_as<T, std::monostate>) {
            return nullptr;
          } else if constexpr (std::same_as<T, Json::Array>) {
            auto array = nlohmann::ordered_json::array();
            for (const Json& element : value) array.push_back(convert(element));
            return array;
          } else if constexpr (std::same_as<T, Json::Object>) {
            auto object = nlohmann::ordered_json::object();
            for (const auto& [name, member] : value) object[name] = convert(member);
            return object;
          } else {
            return value;
          }
        },
        json.value_);
  }

 private:
  struct OpenContainer {
    Json container;
    std::set<std::string> keys;
  };

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (auto* array = std::get_if<Json::Array>(&open_.back().container.value_)) {
      array->push_back(std::move(value));
    } else {
      auto& member = std::get<Json::Object>(open_.back().container.value_).back();
      member.second = std::move(value);
      return open_.size() > 1 || member.first != last_;
    }
    return true;
  }

  bool open(Json container) {
    if (open_.size() == Json::max_depth) fail("JSON is nested deeper than the limit of {}", Json::max_depth);
    open_.push_back({std::move(container), {}});
    return true;
  }

  bool close() {
    Json container = std::move(open_.back().container);
    open_.pop_back();
    return add(std::move(container));
  }

  std::optional<std::string_view> last_;
  std::vector<OpenContainer> open_;
  Json root_;
};

Json::Json() = default;
Json::Json(bool value) : value_{value} {}
Json::Json(double value) : value_{value} {}
Json::Json(std::int64_t value) : value_{value} {}
Json::Json(std::string value) : value_{std::move(value)} {}
Json::Json(std::string_view value) : value_{std::string{value}} {}
Json::Json(const char* value) : value_{std::string{value}} {}
Json::Json(Array values) : value_{std::move(values)} {}
Json::Json(Object members) : value_{std::move(members)} {}
Json::Json(const Json& other) = default;
Json::Json(Json&& other) noexcept = default;
Json& Json::operator=(const Json& other) = default;
Json& Json::operator=(Json&& other) noexcept = default;
Json::~Json() = default;

bool Json::operator==(const Json& other) const { return value_ == other.value_; }

Json Json::parse(std::string_view text) {
  JsonBridge bridge;
  nlohmann::json::sax_parse(text, &bridge);
  return bridge.take();
}

std::string Json::with_infinities_spelt(std::string_view text) {
  constexpr std::string_view word = "Infinity";
  std::string spelt;
  std::size_t copied = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\') ++i;
    if (in_string || !text.substr(std::min(i, text.size())).starts_with(word)) continue;
    spelt.append(text.substr(copied, i - copied)).append(R"({"__float__": "Infinity"})");
    copied = i + word.size();
  }
  return spelt.append(text.substr(copied));
}

Json Json::parse_member(std::string_view text, std::string_view key) {
  JsonBridge bridge{key};
  nlohmann::json::sax_parse(text, &bridge);
  const Json start = bridge.take();
  const Json* member = start.find(key);
  return member == nullptr ? Json{} : *member;
}

std::string Json::dump(bool pretty) const {
  return JsonBridge::convert(*this).dump(pretty ? 2 : -1, ' ', false,
                                         nlohmann::json::error_handler_t::replace);
}

template <class T>
const T& Json::expect(std::string_view kind) const {
  if (const T* value = std::get_if<T>(&value_)) return *value;
  if (is_array()) fail("expected {}, got an array", kind);
  if (std::holds_alternative<Object>(value_)) fail("expected {}, got an object", kind);
  if (const auto* text = std::get_if<std::string>(&value_))
    fail("expected {}, got the string {}", kind, quote(*text));
  fail("expected {}, got {}", kind, dump());
}

bool Json::boolean() const { return expect<bool>("true or false"); }
const std::string& Json::string() const { return expect<std::string>("a string"); }
const Json::Array& Json::array() const { return expect<Array>("an array"); }
const Json::Object& Json::object() const { return expect<Object>("an object"); }

std::int64_t Json::integer() const {
  const double* real = std::get_if<double>(&value_);
  const auto whole = real != nullptr ? exact_integer(*real) : std::nullopt;
  return whole ? *whole : expect<std::int64_t>("an integer");
}

double Json::number() const {
  const auto* whole = std::get_if<std::int64_t>(&value_);
  return whole != nullptr ? static_cast<double>(*whole) : expect<double>("a number");
}

const Json* Json::find(std::string_view key) const {
  for (const auto& [name, member] : object()) {
    if (name == key) return &member;
  }
  return nullptr;
}

const Json& Json::at(std::string_view key) const {
  const Json* member = find(key);
  if (member == nullptr) fail("the key {} is missing", quote(key));
  return *member;
}

}  // namespace kjit
