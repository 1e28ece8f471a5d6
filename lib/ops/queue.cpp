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

void Queue::map(device::Matrix& matrix) const {
  if (arch_ != Arch::sm_90a) return;
  static_assert(sizeof(matrix.tensor_map) == sizeof(CUtensorMap));
  const std::array size{static_cast<cuuint64_t>(matrix.columns), static_cast<cuuint64_t>(matrix.rows),
                        static_cast<cuuint64_t>(matrix.layers)};
  const std::array stride_bytes{static_cast<cuuint64_t>(matrix.stride) * 2,
                                static_cast<cuuint64_t>(matrix.layer_stride) * 2};
  const std::array<cuuint32_t, 3> panel{device::panel_columns, static_cast<cuuint32_t>(matrix.panel_rows), 1};
  constexpr std::array<cuuint32_t, 3> every_element{1, 1, 1};
  state_of(stream_).context->enter_to_launch()->TensorMapEncodeTiled(
      reinterpret_cast<CUtensorMap*>(matrix.tensor_map), CU_TENSOR_MAP_DATA_TYPE_UINT16,
      matrix.layers == 0 ? 2 : 3, const_cast<void*>(matrix.data), size.data(), stride_bytes.data(),
      panel.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace kjit::ops
