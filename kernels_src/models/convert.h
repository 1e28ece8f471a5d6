// For both the host compiler and NVRTC.
#pragma once

namespace kjit::device {

/// Some of a weight's elements, in the order in which they are stored.
struct WeightCopy {
  constexpr long long place_of(long long index) const {
    return rows == 0 ? first + index : (first + index) % rows * columns + (first + index) / rows;
  }

  long long first;
  long long count;
  long long rows;  // of the weight, if it is stored transposed, or else 0
  long long columns;
};

}  // namespace kjit::device
