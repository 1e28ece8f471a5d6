#pragma once

#include <optional>

#include "core/access.hpp"
#include "ops/quant/packed_shape.hpp"

namespace kjit::detail {

struct PackedState {
  struct OnDevice {
    OnDevice(const ops::PackedShape& shape, const Pool& pool, Stream queue)
        : stream{std::move(queue)},
          words{pool.allocate<std::uint32_t>(stream, shape.weight())},
          scales{pool.allocate<std::uint16_t>(stream, shape.scales())} {}

    Stream stream;
    Buffer<std::uint32_t> words;
    Buffer<std::uint16_t> scales;
  };

  static PackedState on_host(const ops::PackedShape& shape) {
    return {shape, std::vector<std::uint32_t>(shape.weight().elements()),
            std::vector<std::uint16_t>(shape.scales().elements())};
  }

  PackedWeights finish() && {
    return Access::make<PackedWeights>(std::make_shared<const PackedState>(std::move(*this)));
  }

  ops::PackedShape shape;

  // Either these two, or the third.
  std::vector<std::uint32_t> words{};
  std::vector<std::uint16_t> scales{};
  std::optional<OnDevice> device{};
};

}  // namespace kjit::detail
