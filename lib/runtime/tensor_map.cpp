#include "runtime/tensor_map.hpp"

#include <array>

#include "runtime/resource.hpp"

namespace kjit::detail {

device::TensorMap tensor_map(const Stream& stream, const void* data, std::span<const MappedAxis> axes,
                             MappedAs form) {
  const bool panels = form == MappedAs::panels;
  constexpr std::array<cuuint32_t, 4> every_element{1, 1, 1, 1};
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 4> stride_bytes{};
  std::array<cuuint32_t, 4> box{};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    sizes[i] = axes[i].size;
    // The driver checks even the stride of an axis that is never stepped along.
    stride_bytes[i] = axes[i].size > 1 ? (panels ? 2 : 4) * axes[i].stride : 16;
    box[i] = axes[i].box;
  }
  device::TensorMap map{};
  static_assert(sizeof map == sizeof(CUtensorMap));
  state_of(stream).context->enter_to_launch()->TensorMapEncodeTiled(
      reinterpret_cast<CUtensorMap*>(&map),
      panels ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, axes.size(),
      const_cast<void*>(data), sizes.data(), &stride_bytes[1], box.data(), every_element.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, panels ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      panels ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_NONE,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

}  // namespace kjit::detail
