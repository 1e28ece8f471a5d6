#include "ops/quant/packed_shape.hpp"

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/parallel.hpp"
#include "ops/matrix/product.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::ops {
namespace {

int checked_count(std::string_view field, std::int64_t count, int least) {
  if (count < least || count > max_features)
    fail("{}: expected {} to {}, got {}", field, least, max_features, count);
  return static_cast<int>(count);
}

}  // namespace

PackedShape::PackedShape(const WeightFormat& weight_format, std::int64_t output_count,
                         std::int64_t input_count)
    : format{weight_format},
      layout{format.bits, format.sparsity == Sparsity::two_of_four, format.group_size},
      outputs{checked_count("out_features", output_count, 1)},
      inputs{checked_count("in_features", input_count, 32)} {
  require_multiple("in_features", inputs, 32);
  require_dtype("dtype", format.dtype, {DType::bf16, DType::f16});
  if (format.bits != 4 && format.bits != 6 && format.bits != 8)
    fail("bits: expected 4, 6 or 8, got {}", format.bits);
  if (const int size = format.group_size; size != 0 && size != 32 && size != 64 && size != 128)
    fail("group_size: expected 32, 64, 128 or 0, got {}", size);
}

std::vector<std::int8_t> PackedShape::integers_of(std::span<const std::uint32_t> words) const {
  std::vector<std::int8_t> integers(static_cast<std::size_t>(outputs) * inputs);
  parallel_for(outputs, [&](std::size_t row) {
    for (int block = 0; block < blocks(); ++block) {
      const std::uint32_t* own = &words[block_start(row / device::group_rows, block)];
      for (int stored = 0; stored < layout.stored_columns(); ++stored) {
        const auto [place, value] = layout.entry(own, static_cast<int>(row % device::group_rows), stored);
        const int input = block * device::block_inputs + place;
        if (input < inputs) integers[row * inputs + input] = static_cast<std::int8_t>(value);
      }
    }
  });
  return integers;
}

WeightFormat unchosen_format() {
  log::warn(
      "no format was given, and the default, INT6 2:4, prunes half of the weights, which harms most models. "
      "Give "
      "a format with Sparsity::none to keep them, or with Sparsity::two_of_four to prune without this "
      "warning");
  return {};
}

}  // namespace kjit::ops
