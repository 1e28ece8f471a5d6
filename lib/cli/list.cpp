#include <fmt/core.h>

#include <array>

#include "cli/commands.hpp"
#include "core/text.hpp"
#include "registry/any_spec.hpp"

namespace kjit::cli {
namespace {

using registry::FieldInfo;
using registry::OpType;

constexpr std::array kind_names{"input", "output", "integer", "number"};

Json to_json(const std::vector<FieldInfo>& fields) {
  Json::Array array;
  for (const auto& [name, value, meaning] : fields) {
    array.emplace_back(Json::Object{{"name", name}, {"default", value}, {"meaning", meaning}});
  }
  return array;
}

Json to_json(const OpType& type) {
  Json::Object arguments;
  for (const auto& [name, kind] : type.arguments)
    arguments.emplace_back(name, kind_names.at(static_cast<std::size_t>(kind)));
  return Json::Object{{"op", type.name},
                      {"summary", type.summary},
                      {"fields", to_json(type.fields)},
                      {"tuning", to_json(type.tuning_fields)},
                      {"arguments", std::move(arguments)},
                      {"sizes", registry::to_json(type.check_sizes)}};
}

void print(std::string_view prefix, const std::vector<FieldInfo>& fields) {
  for (const auto& [name, value, meaning] : fields) {
    fmt::print("  {:<26}{:<10}{}\n", fmt::format("{}{}", prefix, name), value.is_null() ? "-" : value.dump(),
               meaning);
  }
}

void print(const OpType& type) {
  fmt::print("{}: {}\n", type.name, type.summary);
  print("", type.fields);
  print("tuning.", type.tuning_fields);
  std::vector<std::string_view> names;
  for (const auto& argument : type.arguments) names.push_back(argument.name);
  fmt::print("  arguments: {}\n  --size {}\n\n", join(names), registry::to_string(type.check_sizes));
}

}  // namespace

Status list(const Options& options) {
  Json::Array all;
  for (const OpType* type : registry::op_types()) {
    if (options.json) {
      all.push_back(to_json(*type));
    } else {
      print(*type);
    }
  }
  if (options.json) fmt::print("{}\n", Json{all}.dump(true));
  return success;
}

}  // namespace kjit::cli
