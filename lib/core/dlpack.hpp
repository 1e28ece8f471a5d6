#pragma once

#include <kjit/kjit.h>

#include <kjit/core/tensor.hpp>

namespace kjit {

/// Throws for a dtype or a rank that kjit does not take.
TensorView view_of(const kjit_tensor& tensor);

}  // namespace kjit
