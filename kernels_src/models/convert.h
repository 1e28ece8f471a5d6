// For both the host compiler and NVRTC.
#pragma once

#include "../common/row_map.h"

namespace kjit::device {

/// A run of a tensor's elements, of which some or all go into a weight.
struct WeightCopy {
  /// `RowMap::none` for an element of another part.
  constexpr long long place_of(long long index) const {
    const long long own = start + index;
    const auto across = static_cast<int>(own / (given_rows > 0 ? given_rows : columns));
    const auto along = static_cast<int>(own % (given_rows > 0 ? given_rows : columns));
    const int row = map.row_at(given_rows > 0 ? along : across);
    if (row == RowMap::none || row >= rows) return RowMap::none;
    const long long place = first + row * columns + (given_rows > 0 ? across : along);
    return swapped_rows == 0 ? place : place % swapped_rows * swapped_columns + place / swapped_rows;
  }

  long long start;  // of the run, in the given matrix
  long long count;
  long long first;  // the part's place in the weight
  long long rows;
  long long columns;
  RowMap map;
  long long given_rows;    // if the given matrix has its inputs first
  long long swapped_rows;  // this and the next are the weight's extents, if that is kept transposed
  long long swapped_columns;
};

}  // namespace kjit::device
