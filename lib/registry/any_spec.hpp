#pragma once

#include <string>
#include <vector>

#include "core/files.hpp"
#include "registry/op_type.hpp"

namespace kjit::registry {

/// A spec of any op, whose fields are known and of the right types.
class AnySpec {
 public:
  explicit AnySpec(const Json& json);

  const OpType& type() const noexcept { return *type_; }
  const Json& json() const noexcept { return json_; }

  /// This spec with another tuning, or with none if it is null.
  AnySpec with_tuning(const Json& tuning) const;

  Json plan(Arch arch) const { return type_->plan(json_, arch); }
  SharedOp compile(const Compiler& compiler) const { return type_->compile(compiler, json_); }

  /// One line: the op, its dtype and the fields that are not at their defaults.
  std::string label() const;

 private:
  const OpType* type_;
  Json json_;
};

/// Each op's fields, defaults, tuning, arguments and sizes.
Json describe_ops();

/// One spec, or an array of them.
std::vector<AnySpec> parse_specs(std::string_view text);
std::vector<AnySpec> load_specs(const fs::path& path);

/// Compiles on all cores.
std::vector<SharedOp> compile_all(const Compiler& compiler, const std::vector<AnySpec>& specs);

/// `defaults` with `chosen` in their place. Throws on a name that the op does not have.
ops::Sizes override_sizes(const OpType& type, ops::Sizes defaults, const ops::Sizes& chosen);

/// "tokens=64"
std::string to_string(const ops::Sizes& sizes);
Json to_json(const ops::Sizes& sizes);

}  // namespace kjit::registry
