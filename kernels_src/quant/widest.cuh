// `quant_linear` for tiles of more than 128 tokens.

extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<2>::threads, 1)
    quant_linear_widest(const __grid_constant__ kjit::device::QuantLinearParams params) {
  kjit::device::QuantLinear<Config, 2, kjit::device::QuantWidestWidths, 256>{params}.run();
}
