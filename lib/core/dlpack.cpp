#include "core/dlpack.hpp"

#include "core/fail.hpp"

namespace kjit {
namespace {

DType dtype_of_tensor(const kjit_tensor& tensor) {
  const auto dtype = tensor.dtype;
  const auto is = [&](int code, int bits) { return dtype.code == code && dtype.bits == bits; };
  if (dtype.lanes != 1) fail("its dtype must have 1 lane, got {}", dtype.lanes);
  if (is(KJIT_BFLOAT, 16)) return DType::bf16;
  if (is(KJIT_FLOAT, 16)) return DType::f16;
  if (is(KJIT_FLOAT, 32)) return DType::f32;
  if (is(KJIT_INT, 32)) return DType::i32;
  if (is(KJIT_INT, 64)) return DType::i64;
  if (is(KJIT_INT, 8)) return DType::i8;
  if (is(KJIT_UINT, 8)) return DType::u8;
  if (is(KJIT_FLOAT8_E4M3, 8)) return DType::e4m3;
  constexpr std::array kinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  fail("its dtype, {}{}, is none that kjit takes", dtype.code < kinds.size() ? kinds.at(dtype.code) : "float",
       dtype.bits);
}

}  // namespace

TensorView view_of(const kjit_tensor& tensor) {
  constexpr int managed = 13;
  if (tensor.ndim < 0 || tensor.ndim > Dims::max_rank)
    fail("a tensor may have up to {} axes, got {}", Dims::max_rank, tensor.ndim);
  if (tensor.ndim > 0 && tensor.shape == nullptr) fail("its shape is null");
  const auto dims = [&](const std::int64_t* values) {
    return Dims{std::span{values, static_cast<std::size_t>(tensor.ndim)}};
  };
  const auto [type, ordinal] = tensor.device;
  TensorView view{static_cast<std::byte*>(tensor.data) + tensor.byte_offset, dtype_of_tensor(tensor),
                  type == KJIT_CUDA || type == managed ? ordinal : host_device, dims(tensor.shape)};
  if (tensor.strides != nullptr) view.strides = dims(tensor.strides);
  return view;
}

}  // namespace kjit
