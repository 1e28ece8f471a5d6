// FP4 (e2m1), for both the host compiler and NVRTC. A code is a sign above three bits of magnitude.
//
// Those three, at the low end of a bf16's exponent, are its value times 2^-126. A word keeps four such pairs
// of bf16, moved so that they interlock, which takes nine instructions to undo.
#pragma once

namespace kjit::device {

constexpr float fp4_value(int code) {
  const int steps = code & 7;
  const float size =
      steps < 4 ? 0.5F * static_cast<float>(steps) : static_cast<float>(steps < 7 ? steps - 2 : 6);
  return (code & 8) != 0 ? -size : size;
}

/// Of the nearest value, with ties to the even code.
constexpr int fp4_code(float value) {
  const float size = value < 0 ? -value : value;
  int code = 0;
  for (int below = 0; below < 7; ++below) {
    const float middle = (fp4_value(below) + fp4_value(below + 1)) / 2;
    code += size > middle || (size == middle && below % 2 == 1) ? 1 : 0;
  }
  return value < 0 && code > 0 ? code + 8 : code;
}

/// One of a word's four pairs.
constexpr unsigned fp4_pair(unsigned word, int which) {
  if (which == 3) return (word & 0x81808180) | (word >> 8 & 0x00400040);
  return (which == 0 ? word << 6 : which == 1 ? word << 2 : word >> 4 | word << 28) & 0x81c081c0;
}

/// The bits of a word that give this pair.
constexpr unsigned fp4_word(unsigned pair, int which) {
  if (which == 3) return (pair & 0x81808180) | (pair & 0x00400040) << 8;
  return which == 0 ? pair >> 6 : which == 1 ? pair >> 2 : pair << 4 | pair >> 28;
}

// Between a pair, and its codes in two bytes.
constexpr unsigned fp4_pair_of(unsigned codes) {
  const unsigned apart = (codes & 0xf) | (codes & 0xf00) << 8;
  return (apart & 0x00080008) << 12 | (apart & 0x00070007) << 6;
}
constexpr unsigned fp4_codes_of(unsigned pair) {
  const unsigned apart = (pair >> 12 & 0x00080008) | (pair >> 6 & 0x00070007);
  return (apart | apart >> 8) & 0x0f0f;
}

enum : int {
  /// Tensor cores get each weight over this, so that its group's scale can make up for the 2^-126 and stay
  /// finite.
  fp4_sum_factor = 256,
  largest_mxfp4_scale = 512,
};

}  // namespace kjit::device
