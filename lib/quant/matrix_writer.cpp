#include "quant/matrix_writer.hpp"

#include <cstring>

#include "core/math.hpp"
#include "core/parallel.hpp"
#include "ops/element.hpp"

namespace kjit::quant {
namespace {

TensorBytes room_for(const StoredTensor& tensor) {
  return {tensor, std::vector<std::uint32_t>(ceil_div(tensor.bytes(), 4))};
}

/// Appends fields to a line of words that are `stride` apart.
class FieldWriter {
 public:
  FieldWriter(std::uint32_t* first, int bits, std::size_t stride = 1)
      : word_{first}, bits_{bits}, stride_{stride} {}

  void add(unsigned field) {
    *word_ |= field << used_;
    used_ += bits_;
    if (used_ < 32) return;
    used_ -= 32;
    word_ += stride_;
    if (used_ > 0) *word_ = field >> (bits_ - used_);
  }

  void add_number(int number) { add(number + (1 << (bits_ - 1))); }

 private:
  std::uint32_t* word_;
  int bits_;
  std::size_t stride_;
  int used_ = 0;
};

void add_packed(const models::StoredMatrix& matrix, const std::int8_t* integers,
                std::vector<TensorBytes>& tensors) {
  TensorBytes values = room_for(matrix.words);
  TensorBytes places = matrix.places ? room_for(*matrix.places) : TensorBytes{};
  parallel_for(matrix.rows(), [&](std::size_t row) {
    const std::int8_t* own = integers + row * matrix.inputs;
    FieldWriter value_writer{&values.words[row * matrix.words.shape[1]], matrix.values.fields.bits};
    if (!matrix.places) {
      for (const std::int8_t integer : std::span{own, static_cast<std::size_t>(matrix.inputs)})
        value_writer.add_number(integer);
      return;
    }
    FieldWriter place_writer{&places.words[row * matrix.places->shape[1]], 2};
    for (int stored = 0; stored < matrix.inputs / 2; ++stored) {
      const int place =
          device::WeightLayout::place([&](int /*row*/, int input) { return own[input]; }, 0, stored);
      place_writer.add(place);
      value_writer.add_number(own[stored / 2 * 4 + place]);
    }
  });
  tensors.push_back(std::move(values));
  if (matrix.places) tensors.push_back(std::move(places));
  tensors.push_back(
      {{matrix.shape, "I64", {2}},
       {static_cast<std::uint32_t>(matrix.rows()), 0, static_cast<std::uint32_t>(matrix.inputs), 0}});
}

std::vector<TensorBytes> fp4_tensors_of(const models::StoredMatrix& matrix,
                                        const ops::LooseWeights& weights) {
  std::vector tensors{room_for(matrix.words), room_for(matrix.scales)};
  FieldWriter codes{tensors[0].words.data(), 4};
  for (const std::int8_t code : weights.integers) codes.add(code);
  FieldWriter scales{tensors[1].words.data(), 8};
  for (const float scale : weights.scales) scales.add(ops::fp4_scale_byte(scale, matrix.values.type()));
  if (!matrix.global_scale.empty())
    tensors.push_back(
        {{matrix.global_scale, "F32", {1}}, {std::bit_cast<std::uint32_t>(1 / weights.row_scales[0])}});
  return tensors;
}

}  // namespace

std::vector<TensorBytes> tensors_of(const models::StoredMatrix& matrix, const ops::LooseWeights& weights) {
  std::vector<TensorBytes> tensors;
  if (is_fp4(matrix.values.type())) return fp4_tensors_of(matrix, weights);
  if (!is_integer(matrix.values.type())) {
    std::memcpy(tensors.emplace_back(room_for(matrix.words)).words.data(), weights.integers.data(),
                weights.integers.size());
  } else {
    add_packed(matrix, weights.integers.data(), tensors);
  }

  const DType dtype = dtype_named(matrix.scales.dtype).value();
  auto* scales = reinterpret_cast<std::byte*>(tensors.emplace_back(room_for(matrix.scales)).words.data());
  for (std::size_t i = 0; i < weights.scales.size(); ++i)
    ops::write_element(dtype, weights.scales[i], scales + i * size_of(dtype));

  if (!matrix.zeros) return tensors;
  std::uint32_t* zeros = tensors.emplace_back(room_for(*matrix.zeros)).words.data();
  const std::size_t groups = matrix.groups();
  parallel_for(groups, [&](std::size_t group) {
    FieldWriter writer{zeros + group, matrix.zero_fields.bits, groups};
    for (std::size_t i = group; i < weights.zeros.size(); i += groups) writer.add_number(weights.zeros[i]);
  });
  return tensors;
}

}  // namespace kjit::quant
