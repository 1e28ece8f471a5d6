// One element of any dtype in host memory.
#pragma once

#include <cstddef>

#include <kjit/core/dtype.hpp>

namespace kjit::ops {

void write_element(DType dtype, double value, std::byte* bytes);
double read_element(DType dtype, const std::byte* bytes);

}  // namespace kjit::ops
