// Weights for timing a model that has none.

#include "../common/types.cuh"
#include "../quant/layout.h"

namespace kjit::device {

/// Calls `visit(index, random bits)` for each of so many elements.
template <class Visit>
void for_each_at_random(i64 count, u32 seed, const Visit& visit) {
  for (i64 i = i64{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += i64{gridDim.x} * blockDim.x) {
    u64 bits = (i + (u64{seed} << 40)) * 0x9e3779b97f4a7c15;
    for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 31) * 0xd1342543de82ef95;
    visit(i, static_cast<u32>(bits >> 32));
  }
}

/// Uniform within `spread` of `mean`.
#define KJIT_RANDOM(T)                                                                            \
  extern "C" __global__ void random_##T(T* data, i64 count, u32 seed, float mean, float spread) { \
    for_each_at_random(count, seed, [&](i64 i, u32 bits) {                                        \
      data[i] = from_float<T>(mean + spread * 0x1p-31F * static_cast<int>(bits));                 \
    });                                                                                           \
  }
KJIT_RANDOM(bf16)
KJIT_RANDOM(f16)
KJIT_RANDOM(f32)

/// Each tile's bytes. A group's scale is within a factor of two of `scale`.
extern "C" __global__ void random_fp4_scales(u32* words, i64 count, u32 seed, WeightLayout layout, int inputs,
                                             float scale) {
  const int of_groups = layout.own_scales_offset(inputs) / 4;
  const u32 usual = layout.type == WeightType::nvfp4 ? 0x38 : __float_as_uint(scale) >> 23;
  for_each_at_random(count, seed, [&](i64 i, u32 bits) {
    const bool is_own = i % (of_groups + layout.own_scales_bytes() / 4) >= of_groups;
    words[i] = is_own ? __float_as_uint(scale) : usual * 0x01010101 + (bits & 0x01010101);
  });
}

/// FP8 stays below 2, and 2:4 keeps one of the first two places and one of the last two.
extern "C" __global__ void random_words(u32* words, i64 count, u32 seed, WeightLayout layout) {
  for_each_at_random(count, seed, [&](i64 i, u32 bits) {
    const bool places = layout.sparse && (i + 1) % layout.thread_words() == 0;
    words[i] = places                            ? (bits & 0x55555555) | 0x88888888
               : layout.type == WeightType::e4m3 ? bits & 0xbfbfbfbf
                                                 : bits;
  });
}

}  // namespace kjit::device
