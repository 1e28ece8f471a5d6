// Other libraries' tensors.
#pragma once

#include <optional>

#include <kjit/kjit.h>
#include <kjit/core/tensor.hpp>

namespace kjit {

/// Empty if DType lacks it.
std::optional<DType> dtype_of_tensor(const kjit_tensor& tensor);
std::string dtype_name_of(const kjit_tensor& tensor);

/// A GPU, or `host_device`.
int device_of(const kjit_tensor& tensor);

/// Throws unless a view can describe it.
TensorView view_of(const kjit_tensor& tensor);

/// The same, whatever its elements are.
TensorView view_as(const kjit_tensor& tensor, DType dtype);

}  // namespace kjit
