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

/// [pages, heads, rows, width], where the last axis is dense. A contiguous cache has one page a sequence.
template <class Void>
struct Cache {
  Void* data;
  long long page_stride;
  long long head_stride;
  long long row_stride;

  template <class T>
  constexpr T* row(long long page, long long head, long long index) const {
    return static_cast<T*>(data) + page * page_stride + head * head_stride + index * row_stride;
  }
};

/// A factor for each head, or ones.
struct Scales {
  const float* data;
  long long stride;

  constexpr float operator[](long long head) const { return data != nullptr ? data[head * stride] : 1.0F; }
};

/// A value for each row, or one for all.
struct RowFloats {
  const float* data;
  long long stride;
  float all;

  constexpr float operator[](long long row) const { return data != nullptr ? data[row * stride] : all; }
};

/// A vector of i32 or i64, or nothing.
struct Indices {
  const void* data;
  long long stride;
  bool wide;

  constexpr long long operator[](long long index) const {
    return wide ? static_cast<const long long*>(data)[index * stride]
                : static_cast<const int*>(data)[index * stride];
  }

  /// The low 32 bits, by one load that nothing has to wait for.
  constexpr int narrow(long long index) const {
    return static_cast<const int*>(data)[index * stride * (wide ? 2 : 1)];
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
