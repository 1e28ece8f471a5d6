// Ops behind one interface, for the CLI, the tests and Python.
#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include <kjit/runtime/compiler.hpp>

#include "core/json.hpp"
#include "ops/problem.hpp"

namespace kjit::registry {

struct FieldInfo {
  std::string_view name;
  Json default_value;  // null if it is derived or left out
  std::string_view meaning;
};

struct ArgumentInfo {
  enum class Kind { input, output, integer, number };

  std::string_view name;
  Kind kind;
};

/// A call has one for each of its op's ArgumentInfo, in order. The empty one keeps the default.
using Argument = std::variant<std::monostate, TensorView, std::int64_t, double>;

class OpType;

/// A compiled op of any type.
class AnyOp {
 public:
  virtual ~AnyOp() = default;

  virtual const OpType& type() const = 0;
  virtual Json spec() const = 0;
  virtual std::string spec_id() const = 0;
  virtual const Binary& binary() const = 0;

  /// Its type's, and then the tensors that its spec declares.
  virtual std::span<const ArgumentInfo> arguments() const = 0;
  virtual void execute(const Stream& stream, std::span<const Argument> arguments) const = 0;
  virtual std::size_t workspace_bytes(std::span<const Argument> arguments) const = 0;

  /// `with_options` uses the op's optional arguments.
  virtual ops::Problem problem(const ops::Sizes& sizes, bool with_options) const = 0;
  virtual ops::Outputs reference(const ops::Inputs& inputs) const = 0;

  /// For that, on a call's own arguments. Empty if the op takes no snippets.
  virtual ops::RunSnippet plain_snippets(const Stream& stream, std::span<const Argument> arguments) const = 0;

  /// The same op as a plain kernel, or null if it has none.
  virtual Json plain_spec() const = 0;
};

using SharedOp = std::shared_ptr<const AnyOp>;

class OpType {
 public:
  virtual ~OpType() = default;

  /// The spec under its own names, with fixed defaults filled in. Checks types but not limits.
  virtual Json normalize(const Json& spec) const = 0;

  /// The spec with every default filled in, its tuning included. Checks limits.
  virtual Json plan(const Json& spec, Arch arch) const = 0;

  virtual SharedOp compile(const Compiler& compiler, const Json& spec) const = 0;

  /// Tunings worth timing. Some may be impossible for a given spec.
  virtual std::vector<Json> candidates() const = 0;

  virtual std::vector<ops::Sample<Json>> samples() const = 0;

  std::string_view name;
  std::string_view summary;
  std::vector<FieldInfo> fields;
  std::vector<FieldInfo> tuning_fields;
  std::vector<ArgumentInfo> arguments;
  ops::Sizes check_sizes;
  std::vector<ops::Sizes> bench_sizes;
};

/// Every op, in the order of registry/table.cpp.
std::span<const OpType* const> op_types();

}  // namespace kjit::registry
