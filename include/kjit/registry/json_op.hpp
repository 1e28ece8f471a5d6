#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include <kjit/runtime/compiler.hpp>

namespace kjit {

namespace registry {
class AnyOp;
}

/// One of a call's arguments, under the name that `kjit list` shows.
struct NamedArgument {
  NamedArgument() = default;
  NamedArgument(std::string_view its_name, const TensorView& tensor) : name{its_name}, value{tensor} {}
  NamedArgument(std::string_view its_name, const ConstTensorView& tensor) : name{its_name}, value{tensor} {}
  NamedArgument(std::string_view its_name, double number) : name{its_name}, value{number} {}
  NamedArgument(std::string_view its_name, std::integral auto integer)
      : name{its_name}, value{static_cast<std::int64_t>(integer)} {}

  /// A Buffer.
  NamedArgument(std::string_view its_name, auto& buffer) requires requires {
    buffer.view();
  } : name{its_name}, value{buffer.view()} {
  }

  std::string_view name;
  std::variant<std::int64_t, double, TensorView, ConstTensorView> value;
};

/// Any op, from its spec as JSON. It is otherwise as `Op`.
class KJIT_API JsonOp {
 public:
  static JsonOp compile(const Compiler& compiler, std::string_view spec);

  void execute(const Stream& stream, std::span<const NamedArgument> arguments) const;
  void execute(const Stream& stream, std::initializer_list<NamedArgument> arguments) const {
    execute(stream, std::span{arguments.begin(), arguments.size()});
  }

  std::size_t workspace_bytes(std::span<const NamedArgument> arguments) const;
  std::string spec() const;
  const Binary& binary() const noexcept;

 private:
  explicit JsonOp(std::shared_ptr<const registry::AnyOp> op) : op_{std::move(op)} {}

  std::shared_ptr<const registry::AnyOp> op_;
};

}  // namespace kjit
