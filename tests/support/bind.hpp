// An op's pure steps, with tensors that are never read.
#pragma once

#include "ops/definition.hpp"
#include "support/support.hpp"

namespace kjit::test {

inline TensorView tensor(const Dims& shape, DType dtype = DType::bf16) {
  alignas(256) static std::byte nowhere{};
  return {&nowhere, dtype, 0, shape};
}

inline TensorView strided(const Dims& shape, const Dims& strides) {
  TensorView view = tensor(shape);
  view.strides = strides;
  return view;
}

template <class Spec>
auto bind(const Spec& spec, const typename Spec::Args& args, Arch arch = Arch::sm_90a) {
  using Definition = ops::Definition<Spec>;
  return Definition::bind(Definition::plan(spec, arch), args, {.multiprocessors = 132});
}

}  // namespace kjit::test
