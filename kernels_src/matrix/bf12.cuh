// From a unit of bf12 to the registers that tensor cores take.
#pragma once

#include "../common/mma.cuh"
#include "bf12.h"

namespace kjit::device {

/// A thread's part of a unit, with its exceptions patched in.
class Bf12Bytes {
 public:
  Bf12Bytes() = default;

  Bf12Bytes(const u8* unit, const u8* its_header, int lane) {
    const auto* own = reinterpret_cast<const uint4*>(unit) + lane;
    low_ = joined(own[0], own[warp_size]);
    const auto nibbles = __builtin_bit_cast(Array<u32, 4>, own[2 * warp_size]);
    const uint4 header = *reinterpret_cast<const uint4*>(its_header);
#pragma unroll
    for (int i = 0; i < Bf12::quartets; ++i)
      high_[i] = Bf12::high_bytes(nibbles[i / 2], i % 2, Bf12::base_of(header.x));
    if (__builtin_expect((header.x & Bf12::has_exceptions) != 0, 0)) patch(header, lane);
  }

  /// For the inputs from 16 * `step` on.
  MatrixA operand(int step) const {
    MatrixA pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = __byte_perm(low_[2 * step + i % 2], high_[2 * step + i % 2], i < 2 ? 0x5140 : 0x7362);
    return pairs;
  }

 private:
  using Quartets = Array<u32, Bf12::quartets>;

  static Quartets joined(uint4 a, uint4 b) { return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}; }

  void patch(uint4 header, int lane) {
    if ((header.x & Bf12::overflows) != 0) {
      const auto* own = reinterpret_cast<const uint4*>(u64{header.w} << 32 | header.z) + lane;
      high_ = joined(__ldg(own), __ldg(own + warp_size));
      return;
    }
#pragma unroll 1
    do {
      const Bf12::Exception exception{header.x};
      const u32 flips = exception.lane() == lane ? exception.flips() : 0;
#pragma unroll
      for (int i = 0; i < Bf12::quartets; ++i) high_[i] ^= exception.quartet() == i ? flips : 0;
      header = {header.y, header.z, header.w, 0};
    } while (header.x != 0);
  }

  Quartets low_;
  Quartets high_;
};

}  // namespace kjit::device
