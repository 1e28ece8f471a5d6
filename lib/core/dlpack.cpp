#include "core/dlpack.hpp"

#include "core/dtype.hpp"
#include "core/fail.hpp"

namespace kjit {

std::optional<DType> dtype_of_tensor(const kjit_tensor& tensor) {
  const auto [code, bits, lanes] = tensor.dtype;
  for (const DTypeInfo& info : dtype_table) {
    if (lanes == 1 && code == static_cast<int>(info.code) && bits == 8 * size_of(info.dtype))
      return info.dtype;
  }
  return std::nullopt;
}

std::string dtype_name_of(const kjit_tensor& tensor) {
  if (const std::optional<DType> known = dtype_of_tensor(tensor)) return std::string{to_string(*known)};
  constexpr std::array kinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const auto dtype = tensor.dtype;
  return fmt::format("{}{}{}", dtype.code < kinds.size() ? kinds.at(dtype.code) : "float", dtype.bits,
                     dtype.lanes != 1 ? fmt::format(" in {} lanes", dtype.lanes) : "");
}

int device_of(const kjit_tensor& tensor) {
  constexpr int managed = 13;
  const auto [type, ordinal] = tensor.device;
  return type == KJIT_CUDA || type == managed ? ordinal : host_device;
}

TensorView view_of(const kjit_tensor& tensor) {
  const std::optional<DType> dtype = dtype_of_tensor(tensor);
  if (!dtype) fail("its dtype, {}, is none that kjit's ops take", dtype_name_of(tensor));
  return view_as(tensor, *dtype);
}

TensorView view_as(const kjit_tensor& tensor, DType dtype) {
  if (tensor.ndim < 0 || tensor.ndim > Dims::max_rank)
    fail("a tensor may have up to {} axes, got {}", Dims::max_rank, tensor.ndim);
  if (tensor.ndim > 0 && tensor.shape == nullptr) fail("its shape is null");
  const auto dims = [&](const std::int64_t* values) {
    return Dims{std::span{values, static_cast<std::size_t>(tensor.ndim)}};
  };
  TensorView view{static_cast<std::byte*>(tensor.data) + tensor.byte_offset, dtype, device_of(tensor),
                  dims(tensor.shape)};
  if (tensor.strides != nullptr) view.strides = dims(tensor.strides);
  return view;
}

}  // namespace kjit
