// Brings one tile's packed weights, scales and zero points into stages, and from there into registers.
#pragma once

#include "../matrix/stage.cuh"
#include "quant_linear_params.h"
#include "unpack.cuh"

namespace kjit::device {

template <class Config>
class WeightStream {
  KJIT_CONSTANT u32 block_bytes = layout_of<Config>().block_bytes();
  KJIT_CONSTANT u32 scale_row_bytes = layout_of<Config>().scale_row_bytes();
  KJIT_CONSTANT int span = layout_of<Config>().scale_span();

 public:
  WeightStream(const PackedOperand& weight, int tile)
      : words_{weight.words + tile * weight.words_stride},
        scales_{weight.scales + tile * weight.scales_stride},
        zeros_{weight.zeros + tile * weight.zeros_stride},
        last_{weight.inputs - 1U} {
    asm volatile("" : "+l"(words_), "+l"(scales_));  // or each step would work them out again
    if constexpr (Config::zero_points) asm volatile("" : "+l"(zeros_));
  }

  /// Into L2, for up to `count` inputs.
  void prefetch(u32 first, u32 count) const {
    if (count == 0) return;
    const u32 last = min(first + count - 1, last_);
    prefetch_bytes(scales_at(first), scales_at(last) - scales_at(first) + scale_row_bytes);
    if (Config::zero_points) prefetch_bytes(zeros_at(first), zeros_at(last) - zeros_at(first) + group_rows);
    prefetch_bytes(words_at(first), words_at(last) - words_at(first) + block_bytes);
  }

  void load(const Stage& stage, QuantStage::Offsets at, const QuantStage& shape, u32 step,
            Eviction eviction) const {
    const u32 first = step * shape.contents.inputs;
    const int zeros_offset = at.scales + shape.scale_rows * scale_row_bytes;
    if (__builtin_expect(first + shape.contents.inputs - 1 <= last_, 1)) {
      stage.load_bytes(at.words, words_at(first), shape.words_bytes, eviction);
      if (shape.scale_rows > 0)
        stage.load_bytes(at.scales, scales_at(first), shape.scale_rows * scale_row_bytes, eviction);
      if (shape.zero_rows > 0)
        stage.load_bytes(zeros_offset, zeros_at(first), shape.zero_rows * group_rows, eviction);
      return;
    }
    // Past the end, the last block and group stand in. They are valid, and x is zero there.
#pragma unroll 1
    for (int i = 0; i < shape.blocks; ++i)
      stage.load_bytes(at.words + i * block_bytes, words_at(min(first + i * block_inputs, last_)),
                       block_bytes, eviction);
#pragma unroll 1
    for (int i = 0; i < larger(shape.scale_rows, shape.zero_rows); ++i) {
      const u32 input = min(first + i * span, last_);
      if (shape.scale_rows > 0)
        stage.load_bytes(at.scales + i * scale_row_bytes, scales_at(input), scale_row_bytes, eviction);
      if (shape.zero_rows > 0)
        stage.load_bytes(zeros_offset + i * group_rows, zeros_at(input), group_rows, eviction);
    }
  }

 private:
  static u32 group_of(u32 input) { return span == 0 ? 0 : input / larger(span, 1); }

  const u8* words_at(u32 input) const { return words_ + input / block_inputs * block_bytes; }
  const u8* scales_at(u32 input) const { return scales_ + group_of(input) * scale_row_bytes; }
  const u8* zeros_at(u32 input) const { return zeros_ + group_of(input) * group_rows; }

  const u8* words_;
  const u8* scales_;
  const u8* zeros_;
  u32 last_;  // input
};

/// A thread's part of a stage's weights.
template <class Config, int Blocks, int ScaleRows, int ZeroRows>
class Fetched {
 public:
  /// `row` is the upper of the thread's two.
  Fetched(const u8* stage, QuantStage::Offsets at, int row) {
    constexpr WeightLayout layout = layout_of<Config>();
    const auto* scales = reinterpret_cast<const typename Config::Scale*>(stage + at.scales);
    const auto* zeros = reinterpret_cast<const i8*>(scales + ScaleRows * layout.scales_in_row());
#pragma unroll
    for (int i = 0; i < Blocks; ++i)
      words_[i].load(stage + at.words + i * layout.block_bytes(), threadIdx.x % group_threads, row);
#pragma unroll
    for (int i = 0; i < 2 * grids_.size; ++i) {
      const int place = i / 2 * group_rows + i % 2 * 8;
      if (ScaleRows > 0)
        grids_[i / 2][i % 2].scale =
            scales[place / layout.rows_to_a_scale() + row / layout.rows_to_a_scale()];
      if (ZeroRows > 0) grids_[i / 2][i % 2].zero = zeros[place + row];
    }
  }

  /// What meets one half of a panel.
  Slice<Config::sparse> slice(int panel, int half) const {
    if constexpr (Config::rounded) {
      return words_[2 * panel + half].bytes();
    } else {
      const auto& rows = grids_[layout_of<Config>().scale_row_of(panel * block_inputs + half * 32)];
      return words_[panel].floats(half, Array<GridOf<Config>, 2>{rows[0], rows[1]});
    }
  }

 private:
  Array<PackedWords<Config>, Blocks> words_;
  Array<Array<typename GridOf<Config>::Numbers, 2>, larger(ScaleRows, 1)> grids_{};
};

}  // namespace kjit::device
