#pragma once

#include <array>

#include "core/access.hpp"
#include "ops/quant/packed_shape.hpp"

namespace kjit::detail {

struct PackedState {
  enum Tensor : std::size_t { words, scales, zeros };

  /// Of zeros.
  explicit PackedState(const ops::PackedShape& its_shape);

  /// Uninitialised.
  PackedState(const ops::PackedShape& its_shape, const Pool& pool, const Stream& its_stream);

  /// It has no elements if the format lacks it.
  TensorView view(Tensor tensor) const;
  std::span<std::byte> bytes(Tensor tensor) const;

  PackedWeights finish() && {
    return Access::make<PackedWeights>(std::make_shared<const PackedState>(std::move(*this)));
  }

  ops::PackedShape shape;

  // Either the first, or the other two.
  std::array<std::vector<std::byte>, 3> on_host{};
  std::array<Buffer<std::byte>, 3> on_device{};
  std::optional<Stream> stream{};
  std::shared_ptr<const void> known_format{};  // last, so that it goes before the memory
};

}  // namespace kjit::detail
