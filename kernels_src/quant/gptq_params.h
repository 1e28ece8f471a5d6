#pragma once

namespace kjit::device {

enum : int { gptq_panel = 128, gptq_threads = 256 };  // a panel's columns are rounded by one launch

struct GptqParams {
  const void* weight;
  long long weight_stride;
  int rows;
  int columns;
  int padded;  // columns, in whole panels

  float* factor;          // [padded, padded]: H, and then its Cholesky factor, both with their axes reversed
  float* inverses;        // [panels, 128, 128]
  float* largest;         // [rows]: magnitudes
  float* carried;         // [rows, padded], reversed: the errors so far times the factor
  float* errors;          // [rows, 128], reversed: the latest panel's
  signed char* integers;  // [rows in whole tiles, padded]
  unsigned* words;
  unsigned short* scales;
};

}  // namespace kjit::device
