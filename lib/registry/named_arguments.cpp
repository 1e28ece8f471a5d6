#include "registry/named_arguments.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit::registry {

std::size_t argument_index(const AnyOp& op, std::string_view name) {
  const std::span<const ArgumentInfo> all = op.arguments();
  const auto found = std::ranges::find(all, name, &ArgumentInfo::name);
  if (found != all.end()) return static_cast<std::size_t>(found - all.begin());
  std::vector<std::string_view> names;
  names.reserve(all.size());
  for (const ArgumentInfo& info : all) names.push_back(info.name);
  fail("{}: unknown argument {}; the arguments are {}", op.type().name, quote(name), join(names));
}

void NamedArguments::add(const NamedArgument& argument) {
  using enum ArgumentInfo::Kind;
  const auto& [name, value] = argument;
  const std::size_t index = argument_index(op_, name);
  const ArgumentInfo::Kind kind = op_.arguments()[index].kind;
  Argument& place = arguments_.at(index);
  if (place.index() != 0) fail("{}: {} is given twice", op_.type().name, name);

  if (const auto* tensor = std::get_if<TensorView>(&value); tensor && (kind == input || kind == output)) {
    place = *tensor;
  } else if (const auto* view = std::get_if<ConstTensorView>(&value); view && kind == input) {
    place = TensorView{const_cast<void*>(view->data), view->dtype, view->device, view->shape, view->strides};
  } else if (const auto* whole = std::get_if<std::int64_t>(&value);
             whole && (kind == integer || kind == number)) {
    place = kind == integer ? Argument{*whole} : Argument{static_cast<double>(*whole)};
  } else if (const auto* real = std::get_if<double>(&value); real && kind == number) {
    place = *real;
  } else {
    constexpr std::array expected{"a tensor", "a tensor that may be written", "an integer", "a number"};
    fail("{}: {}: expected {}", op_.type().name, name, expected.at(static_cast<std::size_t>(kind)));
  }
}

}  // namespace kjit::registry
