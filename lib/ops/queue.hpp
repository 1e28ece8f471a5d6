#pragma once

#include <optional>
#include <span>

#include <kjit/runtime/kernel.hpp>
#include <kjit/runtime/pool.hpp>

#include "runtime/tensor_map.hpp"

namespace kjit::ops {

using detail::MappedAxis;

/// Where one call of an op puts its launches.
class Queue {
 public:
  Queue(std::string_view op, const Stream& stream, std::span<const Kernel> kernels, const Pool& pool,
        Arch arch)
      : op_{op}, stream_{stream}, kernels_{kernels}, pool_{pool}, arch_{arch} {}

  /// `kernel` is a place in the Definition's list of them.
  template <class Params>
  void launch(std::size_t kernel, const LaunchConfig& config, const Params& params) const {
    kernels_[kernel].launch(stream_, config, params);
  }

  /// The caller's workspace, or else one from the pool that lasts until the launches have run.
  void* workspace(void* given, std::size_t bytes);

  /// Fills in a map, if the target uses them.
  void map(device::TensorMap& map, const void* data, std::span<const MappedAxis> axes,
           detail::MappedAs form = detail::MappedAs::panels) const;
  void map(device::Matrix& matrix) const;

 private:
  std::string_view op_;
  const Stream& stream_;
  std::span<const Kernel> kernels_;
  const Pool& pool_;
  Arch arch_;
  std::optional<Buffer<std::byte>> pooled_;
};

}  // namespace kjit::ops
