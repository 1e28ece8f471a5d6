#include "runtime/tensor_map.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include <kjit/runtime/tensor_map.hpp>

#include "core/fail.hpp"
#include "runtime/resource.hpp"

namespace kjit {
namespace {

constexpr int most_mapped_axes = 5;

CUtensorMap encode(detail::ContextState& context, const void* data, std::span<const detail::MappedAxis> axes,
                   CUtensorMapDataType type, std::size_t element_bytes, TensorMap::Options options) {
  constexpr std::array<cuuint32_t, most_mapped_axes> every_element{1, 1, 1, 1, 1};
  std::array<cuuint64_t, most_mapped_axes> sizes{};
  std::array<cuuint64_t, most_mapped_axes> stride_bytes{};
  std::array<cuuint32_t, most_mapped_axes> box{};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    sizes[i] = axes[i].size;
    // The driver checks even the stride of an axis that is never stepped along.
    stride_bytes[i] = axes[i].size > 1 ? element_bytes * axes[i].stride : 16;
    box[i] = axes[i].box;
  }
  CUtensorMap map{};
  context.enter_to_launch()->TensorMapEncodeTiled(
      &map, type, axes.size(), const_cast<void*>(data), sizes.data(), &stride_bytes[1], box.data(),
      every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CUtensorMapSwizzle(std::bit_width(options.swizzle / 32U)),
      CUtensorMapL2promotion(std::bit_width(options.l2_promotion / 64U)), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

/// It matters to copies that reduce.
CUtensorMapDataType mapped_type(DType dtype) {
  if (dtype == DType::bf16) return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  if (dtype == DType::f16) return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  if (dtype == DType::f32) return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  if (dtype == DType::f64) return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
  if (dtype == DType::i32) return CU_TENSOR_MAP_DATA_TYPE_INT32;
  if (dtype == DType::i64) return CU_TENSOR_MAP_DATA_TYPE_INT64;
  return std::array{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                    CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64}
      .at(std::countr_zero(size_of(dtype)));
}

/// The driver would say only that a value is invalid.
void require_mappable(const ConstTensorView& tensor, const Dims& box, TensorMap::Options options) {
  const int rank = tensor.shape.rank();
  const auto bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
  if (rank < 1 || rank > most_mapped_axes)
    fail("expected 1 to {} axes, got shape {}", most_mapped_axes, to_string(tensor.shape));
  if (box.rank() != rank ||
      std::ranges::any_of(box, [](std::int64_t size) { return size < 1 || size > 256; }))
    fail("box: expected {} sizes of 1 to 256, got {}", rank, to_string(box));
  if (std::ranges::count(std::array{0, 32, 64, 128}, options.swizzle) == 0)
    fail("swizzle must be 0, 32, 64 or 128, got {}", options.swizzle);
  if (std::ranges::count(std::array{0, 64, 128, 256}, options.l2_promotion) == 0)
    fail("l2_promotion must be 0, 64, 128 or 256, got {}", options.l2_promotion);
  const std::int64_t row = box[rank - 1] * bytes;
  if (row % 16 != 0 || (options.swizzle != 0 && row > options.swizzle))
    fail("box: its rows must be a multiple of 16 bytes, and no longer than a swizzle; got {} bytes", row);
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % 16 != 0)
    fail("its address must be a multiple of 16 bytes");
  for (int axis = 0; axis < rank; ++axis) {
    if (tensor.shape[axis] < 1 || tensor.shape[axis] > 1LL << 32)
      fail("its axes must be 1 to 2^32 long, got {}", to_string(tensor.shape));
    const std::int64_t stride = tensor.strides[axis];
    const bool fits = axis == rank - 1
                          ? stride == 1
                          : stride >= 0 && stride < (1LL << 40) / bytes && stride * bytes % 16 == 0;
    if (!fits && tensor.shape[axis] > 1)
      fail("its last stride must be 1, and the others multiples of 16 bytes; got strides {}",
           to_string(tensor.strides));
  }
}

}  // namespace

TensorMap TensorMap::of(const Context& context, const ConstTensorView& tensor, const Dims& box,
                        Options options) {
  const Device& device = context.device();
  if (device.compute_capability < 90) fail<Unavailable>("tensor map: {} has no TMA", device.name);
  if (tensor.device != device.ordinal) fail("tensor map: expected a tensor on GPU {}", device.ordinal);
  blaming("tensor map", [&] { require_mappable(tensor, box, options); });
  std::vector<detail::MappedAxis> axes;
  for (int axis = box.rank() - 1; axis >= 0; --axis)
    axes.push_back({tensor.shape[axis], tensor.strides[axis], static_cast<int>(box[axis])});
  return std::bit_cast<TensorMap>(encode(state_of(context), tensor.data, axes, mapped_type(tensor.dtype),
                                         size_of(tensor.dtype), options));
}

device::TensorMap detail::tensor_map(const Stream& stream, const void* data, std::span<const MappedAxis> axes,
                                     MappedAs form) {
  ContextState& context = *state_of(stream).context;
  return std::bit_cast<device::TensorMap>(
      form == MappedAs::panels  ? encode(context, data, axes, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, {128, 128})
      : form == MappedAs::words ? encode(context, data, axes, CU_TENSOR_MAP_DATA_TYPE_UINT32, 4, {0, 0})
                                : encode(context, data, axes, CU_TENSOR_MAP_DATA_TYPE_UINT64, 8, {0, 128}));
}

}  // namespace kjit
