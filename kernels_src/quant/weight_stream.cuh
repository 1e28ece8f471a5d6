// Brings one tile's packed weights and scales into stages.
#pragma once

#include "../matrix/stage.cuh"
#include "quant_linear_params.h"
#include "unpack.cuh"

namespace kjit::device {

template <class Config>
class WeightStream {
  KJIT_CONSTANT u32 block_bytes = layout_of<Config>().block_bytes();

 public:
  WeightStream(const PackedOperand& weight, int tile)
      : words_{reinterpret_cast<const u8*>(weight.words + tile * weight.words_stride)},
        scales_{reinterpret_cast<const u8*>(weight.scales + tile * weight.scales_stride)},
        last_{weight.inputs - 1U} {
    asm volatile("" : "+l"(words_), "+l"(scales_));  // or each step would work them out again
  }

  /// Into L2, for up to `count` inputs.
  void prefetch(u32 first, u32 count) const {
    if (count == 0) return;
    const u32 last = min(first + count - 1, last_);
    prefetch_bytes(scales_at(first), scales_at(last) - scales_at(first) + scale_row_bytes);
    prefetch_bytes(words_at(first), words_at(last) - words_at(first) + block_bytes);
  }

  void load(const Stage& stage, int offset, const QuantStage& shape, u32 step, Eviction eviction) const {
    const u32 first = step * shape.contents.inputs;
    const int scales_offset = offset + shape.blocks * block_bytes;
    if (__builtin_expect(first + shape.contents.inputs - 1 <= last_, 1)) {
      stage.load_bytes(offset, words_at(first), shape.blocks * block_bytes, eviction);
      if (shape.scale_rows > 0)
        stage.load_bytes(scales_offset, scales_at(first), shape.scale_rows * scale_row_bytes, eviction);
      return;
    }
    // Past the end, the last block and scales stand in. They are valid, and x is zero there.
#pragma unroll 1
    for (int i = 0; i < shape.blocks; ++i)
      stage.load_bytes(offset + i * block_bytes, words_at(min(first + i * block_inputs, last_)), block_bytes,
                       eviction);
#pragma unroll 1
    for (int i = 0; i < shape.scale_rows; ++i) {
      stage.load_bytes(scales_offset + i * scale_row_bytes,
                       scales_at(min(first + i * Config::group_size, last_)), scale_row_bytes, eviction);
    }
  }

 private:
  const u8* words_at(u32 input) const { return words_ + input / block_inputs * block_bytes; }
  const u8* scales_at(u32 input) const {
    if constexpr (Config::group_size == 0) {
      return scales_;
    } else {
      return scales_ + input / Config::group_size * scale_row_bytes;
    }
  }

  const u8* words_;
  const u8* scales_;
  u32 last_;  // input
};

}  // namespace kjit::device
