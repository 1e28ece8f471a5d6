#pragma once

namespace kjit::device {

enum : int { gptq_panel = 128, gptq_threads = 256 };  // a panel's columns are rounded by one launch

/// Columns are numbered in the order in which they are rounded, and inputs as the layer has them.
struct GptqParams {
  int columns;
  int padded;        // columns, in whole panels
  const int* order;  // each column's input
  float* factor;     // [padded, padded]: H, and then its Cholesky factor, both with their axes reversed
  float* inverses;   // [panels, 128, 128]
  const float* importance;  // of each input, to the search for grids

  void* weight;
  long long weight_stride;
  int rows;
  bool overwrites;  // the weight, with what it is rounded to
  float* shift;     // [rows, inputs]: if it is there, it is added to the weight

  float row_scale;  // of NVFP4, by which `scales` are multiplied too

  float* largest;         // [rows]: magnitudes
  float* carried;         // [rows, padded], reversed: the errors so far times the factor
  float* errors;          // [rows, 128], reversed: the latest panel's
  signed char* integers;  // [rows, inputs]
  float* scales;          // [rows, groups]
  signed char* zeros;     // likewise
};

}  // namespace kjit::device
