#include "ops/snippets.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "core/text.hpp"
#include "jit/tokens.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {
namespace {

constexpr std::size_t longest_name = 64;

device::SnippetInput bind_input(const std::string& name, DType dtype, const ConstTensorView& view,
                                int device) {
  TensorChecker{device, dtype}.dense(name, view);
  constexpr std::int64_t most = std::numeric_limits<int>::max();
  const std::int64_t last = view.shape.elements() - 1;
  device::SnippetInput input{view.data, last, static_cast<int>(std::min(last, most)), {1, 1, 1}};
  for (int i = 0; i < std::min(view.shape.rank(), 3); ++i) {
    const int axis = view.shape.rank() - 1 - i;
    input.last_axes[i] = axis == 0 ? static_cast<int>(std::min(view.shape[0], most))
                                   : TensorChecker::count(name, view, axis, most);
  }
  return input;
}

}  // namespace

void require_names(std::string_view field, const TensorTypes& tensors,
                   std::span<const std::string_view> taken) {
  if (tensors.size() > device::max_snippet_inputs)
    fail("{}: there may be {}, got {}", field, int{device::max_snippet_inputs}, tensors.size());
  for (const auto& [name, dtype] : tensors) {
    if (!jit::is_identifier(name) || name.size() > longest_name)
      fail("{}: {} is not a C++ identifier of up to {} letters", field, quote(name), longest_name);
    if (std::ranges::count(taken, name) > 0 || name == "stream" || name.starts_with("kjit"))
      fail("{}: the name {} is the op's own, so choose another", field, quote(name));
  }
}

void require_used(std::string_view field, const TensorTypes& tensors,
                  std::initializer_list<std::string_view> snippets) {
  for (const auto& tensor : tensors) {
    const auto uses = [&](std::string_view snippet) { return jit::mentions(snippet, tensor.first); };
    if (std::ranges::none_of(snippets, uses)) fail("{}: no snippet uses {}", field, quote(tensor.first));
  }
}

template <class Void>
std::vector<BasicTensorView<Void>> in_declared_order(const TensorTypes& declared,
                                                     const std::vector<NamedTensor<Void>>& given) {
  std::vector<BasicTensorView<Void>> views(declared.size());
  for (const auto& [name, view] : given) {
    const auto found = declared.find(name);
    if (found == declared.end()) fail("{} was given, but the spec does not declare it", quote(name));
    BasicTensorView<Void>& place = views[std::distance(declared.begin(), found)];
    if (place) fail("{} is given twice", name);
    place = view;
  }
  for (std::size_t i = 0; const auto& [name, dtype] : declared) {
    if (!views[i++]) fail("{} is missing: expected a tensor of {}", name, to_string(dtype));
  }
  return views;
}

template std::vector<ConstTensorView> in_declared_order(const TensorTypes&, const NamedInputs&);
template std::vector<TensorView> in_declared_order(const TensorTypes&, const NamedOutputs&);

InputBinder::InputBinder(TensorTypes inputs, std::initializer_list<std::string_view> snippets)
    : inputs_{std::move(inputs)} {
  constexpr auto conditions =
      std::to_array<std::string_view>({"?", "&&", "||", "and", "or", "if", "for", "while", "switch", "{"});
  for (const std::string_view snippet : snippets) {
    const std::vector<std::string_view> tokens = jit::tokens_of(snippet);
    const auto end = std::ranges::find_first_of(tokens, conditions);
    for (auto token = tokens.begin(); end - token > 3; ++token) {
      if (token[1] == "[" && token[3] == "]") certain_reads_.emplace_back(token[0], token[2]);
    }
  }
}

device::SnippetInputs InputBinder::bind(const NamedInputs& given, int device,
                                        std::initializer_list<IndexRange> ranges) const {
  device::SnippetInputs bound{};
  if (inputs_.empty() && given.empty()) return bound;
  const std::vector<ConstTensorView> views = in_declared_order(inputs_, given);
  const bool idle = std::ranges::count(ranges, 0, &IndexRange::count) > 0;
  for (std::size_t i = 0; const auto& [name, dtype] : inputs_) {
    const std::int64_t size = (bound.of[i] = bind_input(name, dtype, views[i], device)).last + 1;
    ++i;
    if (idle) continue;
    if (size == 0) fail("{} has no elements", name);
    for (const auto& [tensor, index] : certain_reads_) {
      const auto* range = std::ranges::find(ranges, index, &IndexRange::index);
      if (tensor == name && range != ranges.end() && size < range->count)
        fail("{0}: {0}[{1}] needs {2} elements, got {3}", name, index, range->count, size);
    }
  }
  return bound;
}

}  // namespace kjit::ops
