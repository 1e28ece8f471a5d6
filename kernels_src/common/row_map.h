// For both the host compiler and NVRTC.
#pragma once

namespace kjit::device {

/// Where a matrix's rows lie among those of a larger one: in evenly spaced runs.
struct RowMap {
  enum : int { whole = 1 << 30, none = -1 };

  constexpr bool is_one_run() const { return run == whole; }
  constexpr int place_of(int row) const { return first + row / run * stride + row % run; }

  /// It may be past the matrix's last.
  constexpr int row_at(int place) const {
    const int own = place - first;
    return own < 0 || own % stride >= run ? none : own / stride * run + own % stride;
  }

  int first = 0;
  int run = whole;
  int stride = whole;
};

}  // namespace kjit::device
