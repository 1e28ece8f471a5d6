#include "ops/queue.hpp"

#include <array>

#include "core/fail.hpp"
#include "runtime/resource.hpp"

namespace kjit::ops {

void* Queue::workspace(void* given, std::size_t bytes) {
  if (given != nullptr || bytes == 0) return given;
  if (state_of(stream_).capturing())
    fail("{}: workspace is missing, and a capture cannot take one from the pool", op_);
  return pooled_.emplace(pool_.allocate<std::byte>(stream_, bytes)).data();
}

void Queue::map(device::TensorMap& map, const void* data, std::span<const MappedAxis> axes,
                detail::MappedAs form) const {
  if (arch_ == Arch::sm_90a) map = detail::tensor_map(stream_, data, axes, form);
}

void Queue::map(device::Matrix& matrix) const {
  map(matrix.tensor_map, matrix.data,
      std::array{MappedAxis{matrix.columns, 1, device::panel_columns},
                 MappedAxis{matrix.rows, matrix.stride, matrix.panel_rows}});
}

}  // namespace kjit::ops
