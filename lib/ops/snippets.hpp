// What the ops with snippets share on the host.
#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "core/fail.hpp"
#include "jit/snippet.hpp"
#include "kernels_src/common/snippet_inputs.h"
#include "ops/definition.hpp"

namespace kjit::ops {

inline constexpr std::string_view inputs_meaning =
    "your own tensors, for the snippets: each name and its dtype";

/// Throws unless each has a name of its own, which is not `taken`.
void require_names(std::string_view field, const TensorTypes& tensors,
                   std::span<const std::string_view> taken);

/// The same for an op, whose snippets have these variables.
template <class Spec>
void require_names(std::string_view field, const TensorTypes& tensors,
                   std::vector<std::string_view> variables) {
  if (tensors.empty()) return;
  const typename Spec::Args args;
  const auto note = [&](std::string_view name, const auto& /*member*/) { variables.push_back(name); };
  Definition<Spec>::arguments(args, note);
  require_names(field, tensors, variables);
}

/// Throws unless one of the snippets mentions each.
void require_used(std::string_view field, const TensorTypes& tensors,
                  std::initializer_list<std::string_view> snippets);

/// A call's tensors, in the order of those that its spec declares. Throws unless they are just those.
template <class Void>
std::vector<BasicTensorView<Void>> in_declared_order(const TensorTypes& declared,
                                                     const std::vector<NamedTensor<Void>>& given);

/// How many values an index takes in a call, where the host knows that.
struct IndexRange {
  std::string_view index;
  std::int64_t count;
};

/// Checks and binds the tensors that snippets index.
class InputBinder {
 public:
  InputBinder() = default;
  InputBinder(TensorTypes inputs, std::initializer_list<std::string_view> snippets);

  /// With a range of 0 the call has no work, and its tensors may be empty.
  device::SnippetInputs bind(const NamedInputs& given, int device,
                             std::initializer_list<IndexRange> ranges) const;

  bool takes(const std::string& name) const { return inputs_.contains(name); }

 private:
  TensorTypes inputs_;
  std::vector<std::pair<std::string, std::string>> certain_reads_;  // each `tensor[index]` under no condition
};

}  // namespace kjit::ops
