#include <fmt/core.h>

#include "cli/commands.hpp"
#include "core/text.hpp"
#include "registry/any_spec.hpp"

namespace kjit::cli {
namespace {

using registry::FieldInfo;
using registry::OpType;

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
  names.reserve(type.arguments.size());
  for (const auto& argument : type.arguments) names.push_back(argument.name);
  fmt::print("  arguments: {}\n  --size {}\n\n", join(names), registry::to_string(type.check_sizes));
}

}  // namespace

Status list(const Options& options) {
  if (options.json) {
    fmt::print("{}\n", registry::describe_ops().dump(true));
  } else {
    for (const OpType* type : registry::op_types()) print(*type);
  }
  return success;
}

}  // namespace kjit::cli
