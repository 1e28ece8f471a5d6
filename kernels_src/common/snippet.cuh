// What a snippet sees: the caller's tensors, and a few functions.
#pragma once

#include "activation.cuh"
#include "dependent_launch.cuh"
#include "snippet_inputs.h"
#include "types.cuh"

namespace kjit::device {

template <class... Each>
struct Types {};

/// Make it after `wait_for_previous_kernel`. To the compiler a snippet's loads are pure, so that equal ones
/// become one and leave loops, and only `zero` keeps them behind that wait.
struct SnippetTensors {
  SnippetTensors() = default;

  template <class Snippet>
  SnippetTensors(Snippet /*reader*/, const SnippetInputs& inputs) : all{&inputs} {
    if constexpr (Snippet::reads != 0) asm volatile("mov.u64 %0, 0;" : "=l"(zero));
  }

  const SnippetInputs* all = nullptr;
  u64 zero = 0;
};

/// Ahead of that wait, this saves a short kernel two trips to memory.
template <class Snippet>
void prefetch_inputs(const SnippetInputs& inputs) {
#pragma unroll
  for (int place = 0; place < max_snippet_inputs; ++place) {
    if (Snippet::reads >> place & 1) prefetch_into_l2(inputs.of[place].data);
  }
}

template <class T>
class Input {
 public:
  Input(const SnippetTensors& tensors, int place)
      : tensor_{tensors.all->of[place]}, address_{reinterpret_cast<u64>(tensor_.data) + tensors.zero} {}

  /// In row-major order. An index outside the tensor gives its last element, and so touches no other memory.
  template <class Index>
  auto operator[](Index index) const requires(!__is_class(Index)) {
    static_assert(
        requires { index % 2; }, "a tensor's index must be an integer");
    if constexpr (sizeof(Index) == 8) {
      return load(min(static_cast<u64>(index), static_cast<u64>(tensor_.last)));
    } else {
      return load(min(static_cast<u32>(index), static_cast<u32>(tensor_.narrow_last)));
    }
  }

  /// By its last axes.
  auto operator()(i64 i, i64 j) const { return (*this)[i * size(-1) + j]; }
  auto operator()(i64 i, i64 j, i64 k) const { return (*this)(i * size(-2) + j, k); }
  auto operator()(i64 i, i64 j, i64 k, i64 l) const { return (*this)(i * size(-3) + j, k, l); }

  /// Of the axis -1, -2 or -3.
  int size(int axis) const { return tensor_.last_axes[min(static_cast<u32>(-1 - axis), 2U)]; }

 private:
  auto load(u64 index) const {
    const u64 address = address_ + index * sizeof(T);
    u64 wide;
    u32 bits;
    if constexpr (sizeof(T) == 8) asm("ld.global.u64 %0, [%1];" : "=l"(wide) : "l"(address));
    if constexpr (sizeof(T) == 4) asm("ld.global.u32 %0, [%1];" : "=r"(bits) : "l"(address));
    if constexpr (sizeof(T) == 2) asm("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(address));
    if constexpr (sizeof(T) == 1) asm("ld.global.u8 %0, [%1];" : "=r"(bits) : "l"(address));

    if constexpr (same_type<T, f64>) {
      return __longlong_as_double(wide);
    } else if constexpr (sizeof(T) == 8) {
      return static_cast<T>(wide);
    } else if constexpr (same_type<T, f32>) {
      return __uint_as_float(bits);
    } else if constexpr (same_type<T, bf16> || same_type<T, f16>) {
      return to_float(T{static_cast<u16>(bits)});
    } else if constexpr (same_type<T, e4m3>) {
      return 256 * to_float(f16{static_cast<u16>((bits & 0x80) << 8 | (bits & 0x7f) << 7)});
    } else {
      return static_cast<T>(bits);
    }
  }

  const SnippetInput& tensor_;
  u64 address_;
};

namespace for_snippets {
using device::gelu;
using device::gelu_tanh;
using device::sigmoid;
using device::silu;
}  // namespace for_snippets

}  // namespace kjit::device
