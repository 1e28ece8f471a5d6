// From a thread's packed words to the registers that tensor cores take.
#pragma once

#include "../common/mma.cuh"
#include "layout.h"

namespace kjit::device {

template <class Config>
constexpr WeightLayout layout_of() {
  return {Config::bits, Config::sparse, Config::group_size};
}

/// The weights that meet 64 bytes of each row of x: one sparse product's, or two dense ones'.
template <bool Sparse>
struct Slice {
  Array<MatrixA, Sparse ? 1 : 2> parts;
  u32 places;
};

/// Two 16-bit values in each word.
template <class T>
u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  if constexpr (same_type<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

/// One thread's share of a block.
template <class Config>
class PackedWords {
  using T = typename Config::Element;

  KJIT_CONSTANT int count = layout_of<Config>().thread_words();
  KJIT_CONSTANT u32 offset = layout_of<Config>().offset();

 public:
  void load(const u8* block) {
    struct alignas(count % 4 == 0 ? 16 : count % 2 == 0 ? 8 : 4) Aligned {
      Array<u32, count> words;
    };
    const Aligned own = reinterpret_cast<const Aligned*>(block)[threadIdx.x % group_threads];
    words_ = own.words;
  }

  /// Half of the block. Weights are multiplied by the scales of the thread's two rows, if there are groups.
  Slice<Config::sparse> floats(int half, const Array<u16, 2>& scales) const {
    Slice<Config::sparse> slice{.places = words_[count - 1]};
#pragma unroll
    for (int i = 0; i < 4 * slice.parts.size; ++i) {
      u32 pair = to_floats(quartet(2 * (half * slice.parts.size + i / 4) + i % 2), i / 2 % 2);
      if constexpr (Config::group_size != 0)
        pair = multiply_add_pairs<T>(pair, twice(scales[i % 2]), twice(0x8000));
      slice.parts[i / 4][i % 4] = pair;
    }
    return slice;
  }

  /// All of the block, as signed bytes or, for s4, as a signed nibble and a zero in each byte.
  Slice<Config::sparse> integers() const {
    constexpr u32 each_byte = 0x01010101;
    Slice<Config::sparse> slice{.places = Config::sparse ? integer_places() : 0};
#pragma unroll
    for (int i = 0; i < 4 * slice.parts.size; ++i) {
      slice.parts[i / 4][i % 4] = Config::s4 ? quartet(i) ^ offset * each_byte
                                             : (quartet(i) + (128 - offset) * each_byte) ^ 128 * each_byte;
    }
    return slice;
  }

 private:
  u32 quartet(int index) const { return layout_of<Config>().quartet(words_.values, index); }

  static u32 twice(u16 bits) {
    u32 pair;
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(bits));
    return pair;
  }

  /// A byte in the mantissa of 128 or 1024 is a float that is larger by just that. The rest is a subtraction.
  static u32 to_floats(u32 bytes, int which_two) {
    constexpr bool narrow = same_type<T, bf16>;
    constexpr u32 base = narrow ? 0x43004300 : 0x64006400;
    constexpr u32 one = narrow ? 0x3f803f80 : 0x3c003c00;
    constexpr u32 signs = 0x80008000;
    const u32 raised = __byte_perm(base, bytes, which_two == 0 ? 0x1514 : 0x1716);
    if constexpr (narrow && Config::bits == 8) {
      constexpr u32 tops = 0x00800080;  // past the mantissa, so they choose between taking off 128 and 256
      return multiply_add_pairs<T>(raised & ~tops, one, (raised & tops) ^ (signs | base | tops));
    } else {
      return multiply_add_pairs<T>(raised, one, signs | base | offset * 0x00010001);
    }
  }

  /// Integer MMA wants one row's places in a thread, and they follow the order of `input_at`.
  u32 integer_places() const {
    const u32 own = words_[count - 1];
    const u32 row =
        __byte_perm(own, __shfl_xor_sync(all_lanes, own, 1), threadIdx.x % 2 == 0 ? 0x5140 : 0x3726);
    return (row & 0xf00ff00f) | (row >> 4 & 0x00f000f0) | (row << 4 & 0x0f000f00);
  }

  Array<u32, count> words_;
};

}  // namespace kjit::device
