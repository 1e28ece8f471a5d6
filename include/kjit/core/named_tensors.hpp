// The tensors that a snippet sees. That is your own C++ inside an op's kernel.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <kjit/core/tensor.hpp>

namespace kjit {

/// In a spec: the tensors that its snippets see, by name.
using TensorTypes = std::map<std::string, DType>;

template <class Void>
struct NamedTensor {
  std::string name;
  BasicTensorView<Void> view;
};

/// In a call: those tensors, in any order.
using NamedInputs = std::vector<NamedTensor<const void>>;
using NamedOutputs = std::vector<NamedTensor<void>>;

}  // namespace kjit
