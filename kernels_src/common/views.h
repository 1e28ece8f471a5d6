// Tensors as kernel parameters, for both the host compiler and NVRTC. Strides count elements.
#pragma once

namespace kjit::device {

/// [outer, inner, width], where the last axis is dense.
template <class Void>
struct Rows {
  Void* data;
  long long outer_stride;
  long long inner_stride;

  template <class T>
  constexpr T* row(long long outer, long long inner) const {
    return static_cast<T*>(data) + outer * outer_stride + inner * inner_stride;
  }
};

using InputRows = Rows<const void>;
using OutputRows = Rows<void>;

/// A vector of i32 or i64, or nothing.
struct Indices {
  const void* data;
  long long stride;
  bool wide;

  constexpr long long operator[](long long index) const {
    return wide ? static_cast<const long long*>(data)[index * stride]
                : static_cast<const int*>(data)[index * stride];
  }
};

struct Positions {
  Indices offsets;
  long long start;

  constexpr long long operator[](long long token) const {
    return start + (offsets.data != nullptr ? offsets[token] : token);
  }
};

}  // namespace kjit::device
