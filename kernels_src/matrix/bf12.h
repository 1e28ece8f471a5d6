// bf16 weights in 12 bits with no loss, for both the host compiler and NVRTC. docs/formats.md describes it.
#pragma once

namespace kjit::device {

/// A matrix is strips of 16 rows. A strip has a unit for each 64 inputs, and then their headers, so that
/// units fill whole cache lines: TMA is slower with any others. A unit is dealt out to a warp as tensor cores
/// want it. A thread has eight quartets, which are each of its two rows' inputs in each step of 16.
///
/// A weight keeps its low byte. Of its high byte it keeps the sign, and 3 bits above the unit's base.
struct Bf12 {
  enum : int {
    rows = 16,
    inputs = 64,
    quartets = 8,
    plane_words = 128,  // two planes of low bytes, and one of nibbles, have four words for each thread
    words = 3 * plane_words,
    bytes = 4 * words,
    most_exceptions = 4,  // a word of the header each
    header_bytes = 4 * most_exceptions,
    overflow_bytes = rows * inputs,
  };

  /// In the header's first word, below the base. A unit with too many exceptions keeps its high bytes
  /// elsewhere, and their address in the header's last two words.
  enum : unsigned { overflows = 1 << 23, has_exceptions = overflows | 0xff };

  static constexpr int strip_bytes(int units) {
    return units * bytes + (units * header_bytes + 127) / 128 * 128;
  }

  static constexpr unsigned base_of(unsigned first_word) { return first_word >> 24; }

  /// A quartet's, before any exception. The lower row's nibbles lie between the upper row's.
  static constexpr unsigned high_bytes(unsigned nibbles, int lower, unsigned base) {
    return ((lower != 0 ? nibbles << 4 | nibbles >> 28 : nibbles) & 0x87878787) + base * 0x01010101;
  }

  /// The bits to flip in one high byte. The header's first word with none ends its exceptions.
  struct Exception {
    static constexpr Exception at(int lane, int quartet, int byte, unsigned flips) {
      return {static_cast<unsigned>(lane << 13 | quartet << 10 | byte << 8) | flips};
    }

    constexpr int lane() const { return static_cast<int>(word >> 13 & 31); }
    constexpr int quartet() const { return static_cast<int>(word >> 10 & 7); }
    constexpr unsigned flips() const { return (word & 0xff) << (word >> 8 & 3) * 8; }

    unsigned word;
  };
};

}  // namespace kjit::device
