#pragma once

/// For an epilogue that takes a good part of a tile's time.
extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<2>::threads, 1)
    linear_alternating(const __grid_constant__ kjit::device::LinearParams params) {
  kjit::device::Linear<Config, 2, kjit::device::WidestWidths, 256, kjit::device::AlternatingRing>{params}
      .run();
}
