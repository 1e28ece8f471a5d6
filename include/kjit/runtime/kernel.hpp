#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include <kjit/core/tensor.hpp>
#include <kjit/jit/binary.hpp>
#include <kjit/runtime/stream.hpp>

namespace kjit {

struct Dim3 {
  constexpr Dim3(std::int64_t x_extent = 1, std::int64_t y_extent = 1, std::int64_t z_extent = 1) noexcept
      : x{x_extent}, y{y_extent}, z{z_extent} {}

  constexpr std::int64_t count() const noexcept { return x * y * z; }
  bool operator==(const Dim3&) const = default;

  std::int64_t x, y, z;
};

struct LaunchConfig {
  Dim3 grid{};  ///< In blocks. An empty grid launches nothing.
  Dim3 block{};
  std::size_t shared_bytes = 0;  ///< Dynamic shared memory, up to the device's limit.
  Dim3 cluster{};                ///< Blocks per cluster; sm_90a and newer.
  bool cooperative = false;      ///< All blocks are resident at once, so they may wait for each other.
  /// On sm_90a and newer, may start before the previous kernel ends. The kernel must then call
  /// kjit::device::wait_for_previous_kernel() before it touches global memory.
  bool dependent = false;
  bool strided = false;  ///< The kernel knows its tensors' strides, so they need not be contiguous.
};

namespace detail {

class ContextState;
struct KernelState;

struct KernelArgument {
  enum class Kind { integer, floating, other };

  const void* data;
  std::size_t size;
  Kind kind;
  std::optional<DType> element{};  // that it points to, or that it is if that is a class
  const ConstTensorView* view = nullptr;
  const TensorView* output = nullptr;

  static KernelArgument of(const ConstTensorView& tensor) noexcept {
    return {&tensor.data, sizeof(void*), Kind::integer, tensor.dtype, &tensor};
  }

  static KernelArgument of(const TensorView& tensor) noexcept {
    return {&tensor.data, sizeof(void*), Kind::integer, tensor.dtype, nullptr, &tensor};
  }

  template <class T>
  static KernelArgument of(const T& value) noexcept {
    static_assert(std::is_trivially_copyable_v<T>,
                  "kernel arguments are copied as bytes; pass buffer.data()");
    constexpr bool integer = std::is_integral_v<T> || std::is_pointer_v<T>;
    const Kind kind = integer ? Kind::integer : std::is_floating_point_v<T> ? Kind::floating : Kind::other;
    KernelArgument argument{&value, sizeof(T),
                            kind};  // NOLINT(bugprone-sizeof-expression): a pointer is passed as itself
    using Element = std::remove_cv_t<std::remove_pointer_t<T>>;
    if constexpr (!std::is_arithmetic_v<T> && requires { DTypeOf<Element>::value; })
      argument.element = dtype_of<Element>;
    return argument;
  }
};

}  // namespace detail

/// A loaded kernel, ready to launch.
class KJIT_API Kernel {
 public:
  /// Throws InvalidArgument unless the arguments match the kernel's parameters in number, in size, and in
  /// being floating-point or not. A TensorView is passed as its address. It and a pointer must have the
  /// parameter's dtype, where that is known.
  template <class... Arguments>
  void launch(const Stream& stream, const LaunchConfig& config, const Arguments&... arguments) const {
    const std::array<detail::KernelArgument, sizeof...(Arguments)> list{
        detail::KernelArgument::of(arguments)...};
    launch_list(stream, config, list);
  }

 private:
  friend struct detail::Access;
  explicit Kernel(std::shared_ptr<const detail::KernelState> state) : state_{std::move(state)} {}

  void launch_list(const Stream& stream, const LaunchConfig& config,
                   std::span<const detail::KernelArgument> arguments) const;

  std::shared_ptr<const detail::KernelState> state_;
};

/// A compiled program, and the GPU that it is for, if any.
class KJIT_API Module {
 public:
  const Binary& binary() const noexcept { return binary_; }

  /// Loads a kernel by its name in C++. A template that is not among `Program::kernels` is compiled now, with
  /// its own copy of any `__device__` variables. Throws Unavailable if the Compiler had no Context.
  Kernel kernel(std::string_view name) const;

 private:
  friend struct detail::Access;
  using Instantiate = std::function<Binary(std::string_view name)>;

  Module(Binary binary, std::shared_ptr<detail::ContextState> context, Instantiate instantiate = {})
      : binary_{std::move(binary)}, state_{std::move(context)}, instantiate_{std::move(instantiate)} {}

  Binary binary_;
  std::shared_ptr<detail::ContextState> state_;
  Instantiate instantiate_;
};

}  // namespace kjit
