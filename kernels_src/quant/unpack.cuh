// From a thread's packed words to the registers that tensor cores take.
#pragma once

#include "../common/fp8.cuh"
#include "../common/mma.cuh"
#include "layout.h"

namespace kjit::device {

template <class Config>
KJIT_CONSTANT WeightType type_of{Config::weight_type};

template <class Config>
constexpr WeightLayout layout_of() {
  return {type_of<Config>, Config::sparse, Config::group_size, Config::zero_points,
          sizeof(typename Config::Scale)};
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

inline u32 twice(u16 bits) {
  u32 pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(bits));
  return pair;
}

/// What takes one row's stored numbers in one group to its weights, two at a time.
template <class Config>
class RowGrid {
  using T = typename Config::Element;
  using Scale = typename Config::Scale;

  KJIT_CONSTANT bool narrow = same_type<T, bf16>;
  KJIT_CONSTANT u32 offset = layout_of<Config>().offset();
  KJIT_CONSTANT u32 base = narrow ? 0x43004300 : 0x64006400;
  KJIT_CONSTANT u32 one = narrow ? 0x3f803f80 : 0x3c003c00;
  KJIT_CONSTANT u32 signs = 0x80008000;
  KJIT_CONSTANT bool past_mantissa = narrow && Config::bits == 8;

 public:
  /// As they are stored.
  struct Numbers {
    Scale scale;
    int zero;
  };

  /// A scale that T does not hold is kept as the sum of two that it does.
  RowGrid(Numbers numbers)
      : lowering_{past_mantissa ? pack_pair<T>(-numbers.zero, -numbers.zero)
                                : (signs | base) + (numbers.zero + offset) * 0x00010001} {
    if constexpr (same_type<Scale, T>) {
      scale_ = twice(numbers.scale.bits);
    } else {
      scale_ = pack_pair<T>(to_float(numbers.scale), to_float(numbers.scale));
      const float rest = to_float(numbers.scale) - unpack_pair(scale_).x;
      rest_ = pack_pair<T>(rest, rest);
    }
  }

  /// Without groups, the scale waits until the sums are done.
  u32 weights(u32 bytes, int which_two) const {
    const u32 values = type_of<Config> == WeightType::e4m3 ? widen_odd_bytes<T>(bytes << 8 * (1 - which_two))
                                                           : integers(bytes, which_two);
    if constexpr (Config::group_size == 0) return values;
    return multiply_add_pairs<T>(values, scale_,
                                 same_type<Scale, T> ? signs : multiply_add_pairs<T>(values, rest_, signs));
  }

 private:
  /// A byte in the mantissa of 128 or 1024 is a float that is larger by just that. The rest is a subtraction.
  u32 integers(u32 bytes, int which_two) const {
    const u32 raised = __byte_perm(base, bytes, which_two == 0 ? 0x1514 : 0x1716);
    if constexpr (past_mantissa) {
      constexpr u32 tops = 0x00800080;  // which choose between taking off 128 and 256
      const u32 values = multiply_add_pairs<T>(raised & ~tops, one, (raised & tops) ^ (signs | base | tops));
      return Config::zero_points ? multiply_add_pairs<T>(values, one, lowering_) : values;
    } else {
      return multiply_add_pairs<T>(raised, one, lowering_);
    }
  }

  u32 lowering_;
  u32 scale_;
  u32 rest_ = 0;
};

/// The same for FP4, whose stored scale has a byte for each group of a block.
template <class Config>
class Fp4Grid {
 public:
  struct Numbers {
    typename Config::Scale scale;
    int zero;
  };

  Fp4Grid(Numbers numbers) : bytes_{numbers.scale} {}

  /// For a pair among the block's inputs from 16 * `step` on. They come out over `fp4_sum_factor`.
  u32 weights(u32 pair, int step) const {
    const int group = step * 16 / Config::group_size;
    const u32 both = two_scales(__byte_perm(bytes_, 0, group < 2 ? 0x4140 : 0x4342));
    return times(pair, twice(group % 2 == 0 ? both : both >> 16));
  }

 private:
  static u32 times(u32 a, u32 b) { return multiply_add_pairs<bf16>(a, b, 0x80008000); }

  /// Each times 2^118.
  static u32 two_scales(u32 apart) {
    if constexpr (type_of<Config> == WeightType::mxfp4) return (apart + 118 * 0x00010001) * 128;
    return times(times(apart * 16, 0x7b807b80), 0x7a807a80);  // the first gives the value of an e4m3
  }

  u32 bytes_;
};

template <class Config>
using GridOf = Either<is_fp4(type_of<Config>), Fp4Grid<Config>, RowGrid<Config>>;

/// One thread's share of a block.
template <class Config>
class PackedWords {
  KJIT_CONSTANT int count = layout_of<Config>().thread_words();
  KJIT_CONSTANT u32 offset = layout_of<Config>().offset();

 public:
  /// For the block's `thread`, the upper of whose two rows is `row`.
  void load(const u8* block, int thread, int row) {
    if constexpr (type_of<Config> == WeightType::e4m3) {
#pragma unroll
      for (int i = 0; i < count; ++i)
        words_[i] = fp8_word(block + WeightLayout::fp8_byte(row + i % 2 * 8, i / 2 * fp8_piece));
    } else {
      struct alignas(count % 4 == 0 ? 16 : count % 2 == 0 ? 8 : 4) Aligned {
        Array<u32, count> words;
      };
      const Aligned own = reinterpret_cast<const Aligned*>(block)[thread];
      words_ = own.words;
    }
  }

  /// Half of the block, on the grids of the thread's two rows.
  Slice<Config::sparse> floats(int half, const Array<RowGrid<Config>, 2>& grids) const {
    Slice<Config::sparse> slice{.places = words_[count - 1]};
#pragma unroll
    for (int i = 0; i < 4 * slice.parts.size; ++i)
      slice.parts[i / 4][i % 4] =
          grids[i % 2].weights(quartet(2 * (half * slice.parts.size + i / 4) + i % 2), i / 2 % 2);
    return slice;
  }

  Slice<false> floats(int half, const Array<Fp4Grid<Config>, 2>& grids) const {
    Slice<false> slice{};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      slice.parts[i / 4][i % 4] =
          grids[i % 2].weights(fp4_pair(words_[2 * half + i / 4], i % 4), 2 * half + i / 4);
    return slice;
  }

  /// Half of a dense block, for the least work: each number's bits as they are, in the low end of a bf16.
  /// That is FP8's value times 2^-120, FP4's times 2^-126, or the stored integer times 2^-133. With 4 bits, a
  /// lower row's is 16 times its own plus the upper row's.
  Slice<false> subnormals(int half) const {
    Slice<false> slice{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int index = 2 * (2 * half + i / 4) + i % 2;
      u32& pair = slice.parts[i / 4][i % 4];
      if constexpr (type_of<Config> == WeightType::e4m3) {
        asm("prmt.b32 %0, %1, 0, %2;"
            : "=r"(pair)
            : "r"(words_[index]), "r"(i / 2 % 2 == 0 ? 0xa280 : 0xb391));  // with signs
        pair = pair * 16 & 0x87f087f0;
      } else if constexpr (is_fp4(type_of<Config>)) {
        pair = fp4_pair(words_[index / 2], i % 4);
      } else {
        pair = __byte_perm(Config::bits == 4 ? words_[index / 2] : quartet(index), 0,
                           i / 2 % 2 == 0 ? 0x4140 : 0x4342);
        if (Config::bits == 4 && i % 2 == 0) pair &= 0x000f000f;
      }
    }
    return slice;
  }

  /// All of the block: as FP8, as signed bytes or, for s4, as a signed nibble and a zero in each byte.
  Slice<Config::sparse> bytes() const {
    constexpr u32 each_byte = 0x01010101;
    Slice<Config::sparse> slice{.places = Config::sparse ? integer_places() : 0};
#pragma unroll
    for (int i = 0; i < 4 * slice.parts.size; ++i) {
      slice.parts[i / 4][i % 4] = type_of<Config> == WeightType::e4m3 ? quartet(i)
                                  : Config::s4                        ? quartet(i) ^ offset * each_byte
                                               : (quartet(i) + (128 - offset) * each_byte) ^ 128 * each_byte;
    }
    return slice;
  }

 private:
  u32 quartet(int index) const { return layout_of<Config>().quartet(words_.values, index); }

  /// A product of bytes gives a thread four inputs in a row. One of 16-bit values gives it two and two, which
  /// go to the even bytes and to the odd ones.
  static u32 fp8_word(const u8* piece) {
    if constexpr (Config::rounded) return reinterpret_cast<const u32*>(piece)[quad_lane()];
    const u16* pairs = reinterpret_cast<const u16*>(piece) + quad_lane();
    return __byte_perm(pairs[0], pairs[4], 0x5140);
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
