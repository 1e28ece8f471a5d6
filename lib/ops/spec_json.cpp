#include "ops/spec_json.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/dtype.hpp"
#include "core/hash.hpp"

namespace kjit::ops {
namespace {

template <class Enum>
using Name = std::pair<std::string_view, Enum>;

constexpr std::array<Name<NormWeight>, 3> norm_weights{
    {{"plain", NormWeight::plain}, {"one_plus", NormWeight::one_plus}, {"none", NormWeight::none}}};

constexpr std::array<Name<Sparsity>, 2> sparsities{
    {{"2:4", Sparsity::two_of_four}, {"none", Sparsity::none}}};

constexpr std::array<Name<Activation>, 4> activations{{{"float", Activation::floating},
                                                       {"int8", Activation::int8},
                                                       {"int4", Activation::int4},
                                                       {"fp8", Activation::fp8}}};

template <class Enum, std::size_t Count>
Enum read_enum(const Json& json, const std::array<Name<Enum>, Count>& names) {
  const std::string wanted = lowercase(trim(json.string()));
  std::vector<std::string_view> choices;
  for (const auto& [name, value] : names) {
    if (name == wanted) return value;
    choices.push_back(name);
  }
  fail("expected one of {}; got {}", join(choices), quote(json.string()));
}

template <class Enum, std::size_t Count>
Json name_of(std::string_view field, Enum value, const std::array<Name<Enum>, Count>& names) {
  const auto* found = std::ranges::find(names, value, &Name<Enum>::second);
  if (found == names.end()) fail("{}: {} is none of its enum's values", field, static_cast<int>(value));
  return found->first;
}

}  // namespace

Json field_json(NormWeight value) { return name_of("weight", value, norm_weights); }
Json field_json(Sparsity value) { return name_of("sparsity", value, sparsities); }
Json field_json(Activation value) { return name_of("activation", value, activations); }

Json field_json(const std::vector<double>& values) {
  return values.empty() ? Json{} : Json{Json::Array(values.begin(), values.end())};
}

Json field_json(const TensorTypes& types) {
  Json::Object members;
  for (const auto& [name, dtype] : types) members.emplace_back(name, to_string(dtype));
  return members.empty() ? Json{} : Json{std::move(members)};
}

void read_field(const Json& json, bool& value) { value = json.boolean(); }
void read_field(const Json& json, double& value) { value = json.number(); }
void read_field(const Json& json, std::string& value) { value = json.string(); }
void read_field(const Json& json, NormWeight& value) { value = read_enum(json, norm_weights); }
void read_field(const Json& json, Sparsity& value) { value = read_enum(json, sparsities); }
void read_field(const Json& json, Activation& value) { value = read_enum(json, activations); }

void read_field(const Json& json, DType& value) {
  value = parse_dtype(json.string(), std::array{DType::bf16, DType::f16, DType::f32, DType::e4m3});
}

void read_field(const Json& json, TensorTypes& types) {
  for (const auto& member : json.object())
    types[member.first] = blaming(quote(member.first), [&] { return parse_dtype(member.second.string()); });
}

void read_field(const Json& json, int& value) {
  const std::int64_t wide = json.integer();
  if (!std::in_range<int>(wide)) fail("{} does not fit 32 bits", wide);
  value = static_cast<int>(wide);
}

void read_field(const Json& json, std::vector<double>& values) {
  for (const Json& element : json.array()) values.push_back(element.number());
}

std::string hash_fields(std::string_view op, Json::Object fields, const Json::Object& defaults) {
  std::erase_if(fields,
                [&](const auto& field) { return std::ranges::find(defaults, field) != defaults.end(); });
  std::ranges::sort(fields, {}, &Json::Object::value_type::first);
  return fmt::format("{}-{:.16}", op, Hasher{}.add(Json{std::move(fields)}.dump()).hex());
}

const Json* FieldReader::take(std::string_view name) {
  known_.push_back(name);
  const Json* found = nullptr;
  for (const auto& [key, value] : members_) {
    if (lowercase(trim(key)) != name) continue;
    if (found != nullptr) fail("the field {} appears twice", name);
    found = &value;
  }
  return found != nullptr && found->is_null() ? nullptr : found;
}

void FieldReader::finish() const {
  for (const auto& [key, value] : members_) {
    if (std::ranges::find(known_, lowercase(trim(key))) == known_.end()) {
      fail("unknown field {}; the fields are {}", quote(key), join(known_));
    }
  }
}

}  // namespace kjit::ops
