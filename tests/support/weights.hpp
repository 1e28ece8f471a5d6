// Layers' weights on the host.
#pragma once

#include "ops/quant/packed_shape.hpp"
#include "support/support.hpp"

namespace kjit::test {

template <class T>
ConstTensorView host_matrix(const std::vector<T>& values, int rows) {
  return {values.data(), dtype_of<T>, host_device, {rows, values.size() / rows}};
}

inline std::vector<WeightFormat> every_width_and_sparsity(Random random) {
  std::vector<WeightFormat> formats;
  for (const int bits : {4, 6, 8}) {
    for (const Sparsity sparsity : {Sparsity::none, Sparsity::two_of_four})
      formats.push_back(
          {random.one_of({DType::bf16, DType::f16}), bits, sparsity, random.one_of({0, 32, 64, 128})});
  }
  return formats;
}

/// Integers from the whole range, in any pattern that the format allows. Scales are up to 8 times `unit`.
inline PackedWeights::Unpacked random_integers(const ops::PackedShape& shape, Random& random, float unit) {
  PackedWeights::Unpacked weights;
  const int limit = shape.layout.offset();
  for (int four = 0; four < shape.outputs * shape.inputs / 4; ++four) {
    const int kept = shape.layout.sparse ? random.one_of({0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 12}) : 15;
    for (int i = 0; i < 4; ++i)
      weights.integers.push_back(
          static_cast<std::int8_t>((kept >> i & 1) * random.between(-limit, limit - 1)));
  }
  for (int i = 0; i < shape.outputs * shape.groups(); ++i)
    weights.scales.push_back(unit * static_cast<float>(random.between(1, 8)));
  return weights;
}

inline PackedWeights pack(const ops::PackedShape& shape, const PackedWeights::Unpacked& weights) {
  return PackedWeights::from_integers(host_matrix(weights.integers, shape.outputs),
                                      host_matrix(weights.scales, shape.outputs), shape.format);
}

inline std::vector<double> dequantize(const ops::PackedShape& shape, const PackedWeights::Unpacked& weights) {
  std::vector<double> values(weights.integers.begin(), weights.integers.end());
  for (int i = 0; i < std::ssize(values); ++i)
    values[i] *= weights.scales[i / shape.inputs * shape.groups() + shape.layout.group_of(i % shape.inputs)];
  return values;
}

}  // namespace kjit::test
