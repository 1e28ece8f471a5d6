// Weights as files hold them, for both the host compiler and NVRTC.
#pragma once

#include "../common/row_map.h"
#include "layout.h"

namespace kjit::device {

/// A matrix of small fields, which one of its axes packs into 32-bit words from their low bits up.
struct Fields {
  /// Row by row, each of so many `row_bits`.
  static constexpr Fields in_rows(int bits, long long row_bits) { return {bits, false, row_bits, 32}; }

  static constexpr Fields of_bytes(int columns) { return {8, false, 8LL * columns, 32, false, true}; }

  constexpr unsigned at(const unsigned* words, int row, int column) const {
    int index = packs_rows ? row : column;
    if (shuffled) index = index / 8 * 8 + index % 8 / 2 + index % 2 * 4;
    const long long bit =
        (packs_rows ? column : row) * line_bits + index * bits / 32 * word_bits + index * bits % 32;
    const int shift = static_cast<int>(bit & 31);
    unsigned field = words[bit >> 5] >> shift;
    if (shift + bits > 32) field |= words[(bit + word_bits) >> 5] << (32 - shift);
    return field & ((1U << bits) - 1);
  }

  /// Fields hold a number plus half of their range, unless they are `signed_bytes`.
  constexpr int number_at(const unsigned* words, int row, int column) const {
    return static_cast<int>(at(words, row, column) ^ (signed_bytes ? 0x80 : 0)) - (1 << (bits - 1));
  }

  int bits;
  bool packs_rows;
  long long line_bits;    // from one index to the next, along the axis that is not packed
  long long word_bits;    // from one word to the next, along the one that is
  bool shuffled = false;  // as AWQ's are: the even ones of each eight come first
  bool signed_bytes = false;
};

/// Integers, FP8's bytes or FP4's codes. With `places` it is 2:4: a row has two of each four, and 2 bits say
/// which.
struct StoredValues {
  enum : int { flawed = 1 << 8 };

  constexpr WeightType type() const { return is_integer(element) ? weight_type(fields.bits, true) : element; }

  /// Gives `flawed` for a NaN, and for places that do not ascend.
  constexpr int at(int own_row, int input) const {
    const int row = row_map.place_of(own_row);
    if (is_fp4(element)) return static_cast<int>(fields.at(words, row, input));
    if (places == nullptr) {
      const int number = fields.number_at(words, row, input);
      const int nan = element_of(element).nan_bits;
      return nan != 0 && (number & nan) == nan ? flawed : number;
    }
    const int first = input / 4 * 2;
    const int lower = static_cast<int>(place_fields.at(places, row, first));
    const int upper = static_cast<int>(place_fields.at(places, row, first + 1));
    if (lower >= upper) return flawed;
    if (input % 4 != lower && input % 4 != upper) return 0;
    return fields.number_at(words, row, first + (input % 4 == upper ? 1 : 0));
  }

  Fields fields;
  int rows;
  WeightType element = WeightType::int8;  // any integer stands for that of the fields' bits
  Fields place_fields{};
  const unsigned* words = nullptr;
  const unsigned* places = nullptr;
  RowMap row_map{};
};

struct RepackParams {
  enum : int { most_parts = 6 };  // a rank's share of a DeltaNet's inputs

  StoredValues parts[most_parts];
  RowOrder rows;
  int inputs;
  const int* order;
  unsigned* words;
  int* flawed_part;
};

}  // namespace kjit::device
