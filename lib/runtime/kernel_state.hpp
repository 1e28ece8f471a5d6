#pragma once

#include <string>
#include <vector>

#include <kjit/runtime/kernel.hpp>

#include "jit/kernel_info.hpp"
#include "jit/signature.hpp"
#include "runtime/context_state.hpp"

namespace kjit::detail {

inline constexpr std::size_t max_arguments = 256;

struct KernelState {
  SharedContext context;
  CUfunction function = nullptr;
  std::string name;
  std::vector<jit::Parameter> parameters;
  std::vector<jit::DeclaredParameter> declared;  // of a user's kernel
  int max_threads = 0;
  std::size_t max_dynamic_shared_bytes = 0;
  bool hopper_or_newer = false;  // has clusters and dependent launch

  void require_count(std::size_t arguments) const;

  /// Throws if a parameter is known not to take the address of such elements. `dtype` is empty for one that
  /// DType lacks.
  void require_points_to(std::size_t index, std::optional<DType> dtype, std::string_view dtype_name) const;

  /// The same, and for a tensor elsewhere, or with gaps unless the launch is `strided`.
  void require_tensor(std::size_t index, const ConstTensorView& view, const LaunchConfig& config) const;

  void launch(const Stream& stream, const LaunchConfig& config,
              std::span<const KernelArgument> arguments) const;

  /// The most such blocks that this GPU can place together, which a small or partitioned one limits.
  int largest_cluster(int threads, std::size_t shared_bytes) const;
};

}  // namespace kjit::detail
