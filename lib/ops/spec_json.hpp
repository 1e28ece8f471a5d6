// A spec's JSON form, derived from its Definition's list of fields.
#pragma once

#include <optional>
#include <vector>

#include <kjit/ops/quant_linear.hpp>
#include <kjit/ops/rms_norm.hpp>

#include "core/fail.hpp"
#include "core/json.hpp"
#include "core/text.hpp"
#include "ops/definition.hpp"

namespace kjit::ops {

// Each type of field: its JSON form, and how to read one. Names are read in any letter case.
inline Json field_json(bool value) { return value; }
inline Json field_json(int value) { return value; }
inline Json field_json(double value) { return value; }
inline Json field_json(DType value) { return to_string(value); }
inline Json field_json(const std::string& value) { return value.empty() ? Json{} : Json{value}; }
Json field_json(const TensorTypes& types);
Json field_json(NormWeight value);
Json field_json(Sparsity value);
Json field_json(Activation value);
Json field_json(const std::vector<double>& values);

void read_field(const Json& json, bool& value);
void read_field(const Json& json, int& value);
void read_field(const Json& json, double& value);
void read_field(const Json& json, DType& value);
void read_field(const Json& json, std::string& value);
void read_field(const Json& json, TensorTypes& types);
void read_field(const Json& json, NormWeight& value);
void read_field(const Json& json, Sparsity& value);
void read_field(const Json& json, Activation& value);
void read_field(const Json& json, std::vector<double>& values);

template <class T>
Json field_json(const std::optional<T>& value) {
  return value ? field_json(*value) : Json{};
}

template <class T>
void read_field(const Json& json, std::optional<T>& value) {
  read_field(json, value.emplace());
}

/// Hands out an object's members by name, and then complains of any that nobody asked for.
class FieldReader {
 public:
  explicit FieldReader(const Json& object) : members_{object.object()} {}

  /// The member, unless it is absent or null.
  const Json* take(std::string_view name);

  template <class T>
  void operator()(std::string_view name, T& field, std::string_view /*meaning*/) {
    if (const Json* json = take(name)) blaming(name, [&] { read_field(*json, field); });
  }

  void finish() const;

 private:
  const Json::Object& members_;
  std::vector<std::string_view> known_;
};

/// Collects the fields that are set.
struct FieldWriter {
  template <class T>
  void operator()(std::string_view name, const T& field, std::string_view /*meaning*/) {
    if (Json json = field_json(field); !json.is_null()) members.emplace_back(name, std::move(json));
  }

  Json::Object members;
};

template <class Spec>
Json tuning_to_json(const typename Spec::Tuning& tuning) {
  FieldWriter writer;
  Definition<Spec>::tuning_fields(tuning, writer);
  return std::move(writer.members);
}

template <class Spec>
typename Spec::Tuning tuning_from_json(const Json& json) {
  return blaming("tuning", [&] {
    typename Spec::Tuning tuning;
    FieldReader reader{json};
    Definition<Spec>::tuning_fields(tuning, reader);
    reader.finish();
    return tuning;
  });
}

template <class Spec>
Json spec_to_json(const Spec& spec) {
  FieldWriter writer{{{"op", Definition<Spec>::name}}};
  Definition<Spec>::fields(spec, writer);
  if (Json tuning = tuning_to_json<Spec>(spec.tuning); !tuning.object().empty()) {
    writer.members.emplace_back("tuning", std::move(tuning));
  }
  return std::move(writer.members);
}

/// The op's name and a hash of the fields that are not among `defaults`.
std::string hash_fields(std::string_view op, Json::Object fields, const Json::Object& defaults);

/// What stored tuning knows a planned spec by. It leaves out the tuning, and the fields that are at their
/// defaults, so a field that a later release adds does not change it. An op whose default changes must go on
/// leaving out the same values, or tuning would pass to another spec.
template <class Spec>
std::string spec_id(const Spec& planned) {
  const auto fields_of = [](const Spec& spec) {
    FieldWriter writer;
    Definition<Spec>::fields(spec, writer);
    return std::move(writer.members);
  };
  Spec left_out;
  if constexpr (requires { Definition<Spec>::left_out_of_id(); })
    left_out = Definition<Spec>::left_out_of_id();
  static const Json::Object defaults = fields_of(left_out);
  return hash_fields(Definition<Spec>::name, fields_of(planned), defaults);
}

template <class Spec>
Spec spec_from_json(const Json& json) {
  Spec spec;
  FieldReader reader{json};
  reader.take("op");
  Definition<Spec>::fields(spec, reader);
  if (const Json* tuning = reader.take("tuning")) spec.tuning = tuning_from_json<Spec>(*tuning);
  reader.finish();
  return spec;
}

}  // namespace kjit::ops
