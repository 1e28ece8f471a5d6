#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include <kjit/ops/quant_linear.hpp>

namespace kjit {

namespace detail {
struct PackedState;
}

/// As in QuantLinearSpec.
struct WeightFormat {
  bool operator==(const WeightFormat&) const = default;

  DType dtype = DType::bf16;
  int bits = 6;
  Sparsity sparsity = Sparsity::none;
  int group_size = 128;
  bool zero_points = false;
  bool fp8 = false;
  std::optional<DType> scale_dtype{};
  bool gated = false;  ///< For a layer with a gate: the rows are the gate's, and then the up rows.
  bool fp4 = false;
};

/// A layer's weights as signed integers, FP8 or FP4, and scales, on the host or on a GPU. They never change,
/// and copies share them.
class KJIT_API PackedWeights {
 public:
  /// From [out_features, in_features] of bf16, f16 or f32 on the host. For 2:4 the largest two of four are
  /// kept. A group's scale takes its largest magnitude to the largest integer, and weights go to the nearest.
  /// With zero points, its range fills that of the integers.
  static PackedWeights from_floats(const ConstTensorView& weight, const WeightFormat& format = {});

  /// From [out_features, in_features] of i8, i32 or i64, or of e4m3 for FP8, and [out_features, groups] of
  /// floats, on the host. Zero points are integers, shaped as the scales. Nothing is rounded: what the format
  /// cannot hold is refused, with its row and column. FP4's integers are its codes, 0 to 15, and NVFP4 may
  /// also have [out_features] of `row_scales`.
  static PackedWeights from_integers(const ConstTensorView& integers, const ConstTensorView& scales,
                                     const WeightFormat& format = {}, const ConstTensorView& zeros = {},
                                     const ConstTensorView& row_scales = {});

  /// As `save` left them, on the host.
  static PackedWeights load(const std::filesystem::path& path);

  /// Writes a safetensors file. If that fails, any old file stays as it was.
  void save(const std::filesystem::path& path) const;

  /// A copy in Buffers from `pool`, which are freed in the order of `stream`. It waits for the stream.
  PackedWeights to_device(const Pool& pool, const Stream& stream) const;
  PackedWeights to_host() const;

  /// Row by row. A weight is its integer, less any zero point, times its group's scale. FP8 gives its bytes,
  /// and FP4 its codes.
  struct Unpacked {
    std::vector<std::int8_t> integers;
    std::vector<float> scales;
  };

  Unpacked unpack() const;
  std::vector<std::int8_t> unpack_zeros() const;  ///< As the scales are; none without zero points.
  std::vector<float> unpack_row_scales()
      const;  ///< Which multiply NVFP4's weights too; none for other formats.

  /// The layer that takes these weights. For gated ones it has `swiglu`.
  QuantLinearSpec spec() const;

  /// The arguments of that layer.
  ConstTensorView weight() const;
  ConstTensorView scales() const;
  ConstTensorView zeros() const;  ///< Empty without zero points.

 private:
  friend struct detail::Access;
  explicit PackedWeights(std::shared_ptr<const detail::PackedState> state) : state_{std::move(state)} {}

  std::shared_ptr<const detail::PackedState> state_;
};

}  // namespace kjit
