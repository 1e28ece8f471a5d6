#pragma once

/// For some hundreds of rows, whose tiles of 128 features would leave much of a last wave empty.
extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<3>::threads, 1)
    linear_tall(const __grid_constant__ kjit::device::LinearParams params) {
  kjit::device::Linear<Config, 3, kjit::device::TallWidths, 192>{params}.run();
}
