#include "registry/any_spec.hpp"

#include <algorithm>
#include <array>

#include "core/parallel.hpp"
#include "ops/spec_json.hpp"

namespace kjit::registry {
namespace {

const OpType* type_of(const Json& spec) {
  std::vector<std::string_view> names;
  for (const OpType* type : op_types()) names.push_back(type->name);
  const Json* op = ops::FieldReader{spec}.take("op");
  if (op == nullptr) fail("the field op is missing; the ops are {}", join(names));

  const std::string& name = blaming("op", [&]() -> const std::string& { return op->string(); });
  const auto found = std::ranges::find(op_types(), lowercase(trim(name)), &OpType::name);
  if (found == op_types().end()) fail("unknown op {}; the ops are {}", quote(name), join(names));
  return *found;
}

std::string brief(const Json& value) {
  if (value.is_array()) return fmt::format("[{} values]", value.array().size());
  std::string text = value.dump();
  std::erase(text, '"');
  return text;
}

constexpr std::array kind_names{"input", "output", "integer", "number"};

Json describe(const std::vector<FieldInfo>& fields) {
  Json::Array array;
  for (const auto& [name, value, meaning] : fields) {
    array.emplace_back(Json::Object{{"name", name}, {"default", value}, {"meaning", meaning}});
  }
  return array;
}

Json describe(const OpType& type) {
  Json::Object arguments;
  for (const auto& [name, kind] : type.arguments)
    arguments.emplace_back(name, kind_names.at(static_cast<std::size_t>(kind)));
  return Json::Object{{"op", type.name},
                      {"summary", type.summary},
                      {"fields", describe(type.fields)},
                      {"tuning", describe(type.tuning_fields)},
                      {"arguments", std::move(arguments)},
                      {"sizes", to_json(type.check_sizes)}};
}

}  // namespace

Json describe_ops() {
  Json::Array all;
  for (const OpType* type : op_types()) all.push_back(describe(*type));
  return all;
}

AnySpec::AnySpec(const Json& json) : type_{type_of(json)}, json_{type_->normalize(json)} {}

AnySpec AnySpec::with_tuning(const Json& tuning) const {
  Json::Object members = json_.object();
  std::erase_if(members, [](const auto& member) { return member.first == "tuning"; });
  members.emplace_back("tuning", tuning);
  return AnySpec{members};
}

std::string AnySpec::label() const {
  std::string text{type_->name};
  for (const FieldInfo& field : type_->fields) {
    const Json* value = json_.find(field.name);
    if (field.name == "dtype") {
      text += " " + value->string();
    } else if (value != nullptr && *value != field.default_value) {
      text += fmt::format(" {}={}", field.name, brief(*value));
    }
  }
  if (const Json* tuning = json_.find("tuning")) text += " tuning=" + brief(*tuning);
  return text;
}

std::vector<AnySpec> parse_specs(std::string_view text) {
  const Json json = Json::parse(text);
  if (!json.is_array()) return {AnySpec{json}};
  std::vector<AnySpec> specs;
  for (const Json& element : json.array()) {
    blaming(fmt::format("spec {}", specs.size() + 1), [&] { specs.emplace_back(element); });
  }
  return specs;
}

std::vector<AnySpec> load_specs(const fs::path& path) {
  const std::string text = read_file(path, Json::max_file_bytes);
  return blaming(quote(path.native()), [&] { return parse_specs(text); });
}

std::vector<SharedOp> compile_all(const Compiler& compiler, const std::vector<AnySpec>& specs) {
  return parallel_map(specs, [&](const AnySpec& spec) { return spec.compile(compiler); });
}

ops::Sizes override_sizes(const OpType& type, ops::Sizes defaults, const ops::Sizes& chosen) {
  constexpr std::int64_t max_size = std::int64_t{1} << 31U;
  for (const auto& [name, value] : chosen) {
    if (!defaults.contains(name))
      fail("{} has no size {}; it takes {}", type.name, quote(name), to_string(defaults));
    if (value < 0 || value > max_size) fail("the size {} must be 0 to {}, got {}", name, max_size, value);
    defaults[name] = value;
  }
  return defaults;
}

std::string to_string(const ops::Sizes& sizes) {
  std::vector<std::string> pieces;
  for (const auto& [name, value] : sizes) pieces.push_back(fmt::format("{}={}", name, value));
  return join(pieces, ",");
}

Json to_json(const ops::Sizes& sizes) { return Json::Object(sizes.begin(), sizes.end()); }

}  // namespace kjit::registry
