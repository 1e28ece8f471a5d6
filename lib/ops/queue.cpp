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

void Queue::map(device::TensorMap& map, const void* data, std::span<const MappedAxis> axes) const {
  if (arch_ != Arch::sm_90a) return;
  static_assert(sizeof map == sizeof(CUtensorMap));
  constexpr std::array<cuuint32_t, 4> every_element{1, 1, 1, 1};
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 4> stride_bytes{};
  std::array<cuuint32_t, 4> box{};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    sizes[i] = axes[i].size;
    // The driver checks even the stride of an axis that is never stepped along.
    stride_bytes[i] = axes[i].size > 1 ? 2 * axes[i].stride : 16;
    box[i] = axes[i].box;
  }
  state_of(stream_).context->enter_to_launch()->TensorMapEncodeTiled(
      reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16, axes.size(),
      const_cast<void*>(data), sizes.data(), &stride_bytes[1], box.data(), every_element.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

void Queue::map(device::Matrix& matrix) const {
  map(matrix.tensor_map, matrix.data,
      std::array{MappedAxis{matrix.columns, 1, device::panel_columns},
                 MappedAxis{matrix.rows, matrix.stride, matrix.panel_rows}});
}

}  // namespace kjit::ops
