// Where packed weights keep each integer, for both the host compiler and NVRTC. docs/formats.md describes it.
#pragma once

#include "../matrix/schedule.h"
#include "format.h"
#include "fp4.h"

namespace kjit::device {

enum : int { block_inputs = 64, fp8_piece = 16, strip_rows = 16 };

/// A block is 64 rows by 64 inputs, dealt out to 128 threads as tensor cores want it. With 2:4, a row stores
/// two integers of each four, and each thread's last word says where they belong.
///
/// FP8 needs no unpacking, so it lies as wgmma reads it: in cells of 8 rows by 16 inputs, row by row. Its
/// bytes count as integers here, and so do FP4's codes.
struct WeightLayout {
  constexpr int thread_words() const { return sparse ? bits / 2 + 1 : bits; }
  constexpr int block_words() const { return group_threads * thread_words(); }
  constexpr int block_bytes() const { return 4 * block_words(); }
  constexpr int stored_columns() const { return sparse ? block_inputs / 2 : block_inputs; }

  /// Integers are stored with this added, which makes them unsigned.
  constexpr int offset() const { return is_fp4(type) ? 0 : 1 << (bits - 1); }

  constexpr int groups(int inputs) const { return group_size == 0 ? 1 : (inputs - 1) / group_size + 1; }
  constexpr int group_of(int input) const { return group_size == 0 ? 0 : input / group_size; }

  constexpr ScaleKind scales() const { return scale_kind(type, group_size); }
  constexpr int rows_to_a_scale() const { return scales() == ScaleKind::block ? strip_rows : 1; }

  /// A tile has a row of scales for each so many inputs. FP4's bytes for a block are one such scale.
  constexpr int scale_span() const { return is_fp4(type) ? block_inputs : group_size; }
  constexpr int scale_row_of(int input) const { return group_size == 0 ? 0 : input / scale_span(); }
  constexpr int scale_rows(int inputs) const { return scale_row_of(inputs - 1) + 1; }

  constexpr int scales_in_row() const { return group_rows / rows_to_a_scale(); }
  constexpr int scale_row_bytes() const { return scales_in_row() * scale_bytes; }

  /// After those, a tile of NVFP4 has its rows' own.
  constexpr int own_scales_offset(int inputs) const { return scale_rows(inputs) * scale_row_bytes(); }
  constexpr int own_scales_bytes() const { return type == WeightType::nvfp4 ? 4 * group_rows : 0; }

  static constexpr int fp8_byte(int row, int input) {
    return row / 8 * 8 * block_inputs + (input / fp8_piece * 8 + row % 8) * fp8_piece + input % fp8_piece;
  }

  /// Four stored integers of one row, a byte each.
  constexpr unsigned quartet(const unsigned* words, int index) const {
    if (bits == 8) return words[index];
    if (is_fp4(type))
      return fp4_codes_of(fp4_pair(words[index / 2], index % 2)) |
             fp4_codes_of(fp4_pair(words[index / 2], 2 + index % 2)) << 16;
    if (bits == 4) return words[index / 2] >> index % 2 * 4 & 0x0f0f0f0f;
    const unsigned* three = words + index / 4 * 3;
    if (index % 4 < 3) return three[index % 4] & 0x3f3f3f3f;
    return (three[0] >> 6 & 0x03030303) | (three[1] >> 4 & 0x0c0c0c0c) | (three[2] >> 2 & 0x30303030);
  }

  constexpr void add_quartet(unsigned* words, int index, unsigned bytes) const {
    if (is_fp4(type)) {
      words[index / 2] |=
          fp4_word(fp4_pair_of(bytes), index % 2) | fp4_word(fp4_pair_of(bytes >> 16), 2 + index % 2);
    } else if (bits != 6) {
      words[index * bits / 8] |= bytes << index * bits % 8;
    } else if (index % 4 < 3) {
      words[index / 4 * 3 + index % 4] |= bytes;
    } else {
      for (int i = 0; i < 3; ++i) words[index / 4 * 3 + i] |= (bytes << (6 - 2 * i)) & 0xc0c0c0c0;
    }
  }

  struct Entry {
    int input;  // in the block
    int value;
  };

  constexpr Entry entry(const unsigned* block, int row, int stored) const {
    if (type == WeightType::e4m3)
      return {stored, static_cast<signed char>(block[fp8_byte(row, stored) / 4] >> stored % 4 * 8)};
    const unsigned* quad = block + (row / 16 * 32 + row % 8 * 4) * thread_words();
    const int half = row / 8 % 2;
    const unsigned bytes = quartet(quad + stored % 8 / 2 * thread_words(), stored / 16 * 2 + half);
    const int value = static_cast<int>(bytes >> (stored % 16 / 8 * 16 + stored % 2 * 8) & 0xff) - offset();
    if (!sparse) return {stored, value};
    const unsigned places = quad[(stored / 8 + 1) * thread_words() - 1];
    return {stored / 2 * 4 + static_cast<int>(places >> (half * 16 + stored % 8 * 2) & 3), value};
  }

  /// Writes one thread's words. `integer(row, input)` reads the block, which must keep to the sparsity.
  template <class Integer>
  constexpr void pack(unsigned* words, int thread, const Integer& integer) const {
    const int top = thread / 32 * 16 + thread % 32 / 4;
    const auto input_of = [&](int row, int stored) {
      return sparse ? stored / 2 * 4 + place(integer, row, stored) : stored;
    };
    for (int i = 0; i < thread_words(); ++i) words[i] = 0;
    for (int i = 0; type == WeightType::e4m3 && i < 2 * fp8_piece; ++i) {
      const auto byte = static_cast<unsigned char>(integer(thread / 16 * 8 + thread % 4 * 2 + i / fp8_piece,
                                                           thread / 4 % 4 * fp8_piece + i % fp8_piece));
      words[i / 4] |= unsigned{byte} << i % 4 * 8;
    }
    for (int index = 0; type != WeightType::e4m3 && index < stored_columns() / 8; ++index) {
      const int row = top + index % 2 * 8;
      unsigned bytes = 0;
      for (int b = 0; b < 4; ++b) {
        const int stored = index / 2 * 16 + b / 2 * 8 + thread % 4 * 2 + b % 2;
        bytes |= static_cast<unsigned>(integer(row, input_of(row, stored)) + offset()) << 8 * b;
      }
      add_quartet(words, index, bytes);
    }
    for (int i = 0; sparse && i < 16; ++i) {
      const int place_in_four = place(integer, top + i / 8 * 8, thread % 4 * 8 + i % 8);
      words[thread_words() - 1] |= static_cast<unsigned>(place_in_four) << 2 * i;
    }
  }

  /// Which of its four inputs a stored column holds. If fewer than two are non-zero, the first zeros fill in.
  template <class Integer>
  static constexpr int place(const Integer& integer, int row, int stored) {
    unsigned kept = 0;
    for (int i = 0; i < 4; ++i) kept |= integer(row, stored / 2 * 4 + i) != 0 ? 1U << i : 0;
    if ((kept & (kept - 1)) == 0) kept |= kept <= 1 ? 3 : 1;
    if (stored % 2 == 1) return kept >= 8 ? 3 : kept >= 4 ? 2 : 1;
    return (kept & 1) != 0 ? 0 : (kept & 2) != 0 ? 1 : 2;
  }

  WeightType type;
  bool sparse;
  int group_size;  // 0 for one scale a row
  bool zero_points = false;
  int scale_bytes = 2;
  int bits = element_of(type).bits;
};

/// Where a layer's rows lie among its tiles' rows. With a gate, a tile has 32 gate rows and then their up
/// rows.
struct RowOrder {
  enum : int { half = group_rows / 2, padding = -1 };

  constexpr int rows() const { return gated ? 2 * features : features; }

  /// Of a feature's gate row, 0, or its up row, 1.
  static constexpr unsigned gated_place(unsigned feature, int which) {
    return feature / half * group_rows + which * half + feature % half;
  }

  constexpr int place_of(int row) const {
    return gated ? static_cast<int>(gated_place(row % features, row / features)) : row;
  }

  constexpr int row_at(int place) const {
    const int feature = gated ? place / group_rows * half + place % half : place;
    return feature >= features ? padding : feature + (gated ? place / half % 2 * features : 0);
  }

  int features;
  bool gated;
};

/// A bit for each of the two largest of four scores. The first wins a tie.
constexpr unsigned largest_two(const float* scores) {
  unsigned kept = 0;
  for (int i = 0; i < 4; ++i) {
    int ahead = 0;
    for (int j = 0; j < 4; ++j) ahead += scores[j] > scores[i] || (scores[j] == scores[i] && j < i) ? 1 : 0;
    kept |= ahead < 2 ? 1U << i : 0;
  }
  return kept;
}

}  // namespace kjit::device
