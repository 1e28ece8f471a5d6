// Runs a snippet by itself, a thread for each list of arguments, so that a reference can use its values.

#include "../common/snippet.cuh"

namespace kjit::device {

/// It becomes any parameter. An array comes last, and takes the rest.
struct PlainArgument {
  template <class T>
  explicit operator T() const {
    T value;
    if constexpr (requires { T::size; }) {
      for (int i = 0; i < T::size; ++i) value[i] = static_cast<float>(first[i]);
    } else {
      value = static_cast<T>(*first);
    }
    return value;
  }

  const double* first;
};

template <class Result, class... Parameters>
float call_with(Result (*apply)(const SnippetTensors&, Parameters...), const SnippetTensors& tensors,
                const double* arguments, auto... taken) {
  if constexpr (sizeof...(taken) == sizeof...(Parameters)) {
    return apply(tensors, static_cast<Parameters>(taken)...);
  } else {
    return call_with(apply, tensors, arguments + 1, taken..., PlainArgument{arguments});
  }
}

}  // namespace kjit::device

template <class Snippet>
__global__ void run_snippet(const __grid_constant__ kjit::device::SnippetInputs inputs,
                            const double* arguments, int each, int count, float* results) {
  const long long call = blockIdx.x * blockDim.x + threadIdx.x;
  if (call < count)
    results[call] = kjit::device::call_with(Snippet::apply, {Snippet{}, inputs}, arguments + call * each);
}
