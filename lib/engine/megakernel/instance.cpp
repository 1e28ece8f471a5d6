#include "engine/megakernel/instance.hpp"

#include <algorithm>

#include "core/math.hpp"
#include "kernels_src/megakernel/packed_boxes.h"
#include "runtime/tensor_map.hpp"

namespace kjit::models {

namespace mega = device::megakernel;

MegakernelInstance::MegakernelInstance(const ModelConfig& config, const MegakernelShape& shape,
                                       const Placement& placement, const Stream& stream)
    : weights_{placement.weights},
      shape_{shape},
      plan_{config, placement.weights.compiler.arch(), shape, &placement},
      kernel_{plan_.compile(placement.weights.compiler).kernel("decode_steps")},
      arena_{placement.weights.context(), stream} {
  std::int64_t packets = 0;
  for (int channel = 0; channel < mega::channel_count; ++channel) {
    pitches_[channel] =
        round_up<int>(plan_.list.packets[channel], 128 / sizeof(mega::Packet));  // whole cache lines
    starts_[channel] = packets;
    packets += std::int64_t{pitches_[channel]} * (channel < mega::partials_channel ? shape.width : 1);
  }
  // A launch reads a whole list's length, from wherever it starts.
  std::vector<mega::Word> words = plan_.list.words;
  words.resize(words.size() + plan_.list.head_word);
  arena_.add(list_, DType::i64, {words.size()});
  arena_.add(maps_, DType::u8,
             {plan_.list.maps.size() * mega::PackedBoxes::count, sizeof(device::TensorMap)});
  arena_.add(channels_, DType::i64, {packets});
  arena_.allocate("the megakernel's channels");
  stream.copy(list_.data, words.data(), bytes_of(list_));
  upload_maps();
  clear_channels();
}

/// The last axis of a map leads to any place among the weights, so one map serves all arrays of its shape.
void MegakernelInstance::upload_maps() const {
  std::vector<device::TensorMap> maps;
  for (const auto& [format, extents, stack] : plan_.list.maps) {
    const auto shape = ops::PackedShape::of_rows(format, extents[0] / stack, extents[1]);
    const mega::PackedBoxes boxes{shape.layout, shape.inputs};
    for (const mega::Box& own : boxes.of) {
      if (own.rows == 0) {
        maps.push_back(maps.back());
        continue;
      }
      const std::int64_t row_words = own.row_bytes / 4;
      const auto* start = static_cast<const std::byte*>(weights_.start()) + own.earlier_bytes;
      const std::array<detail::MappedAxis, 4> axes{
          {{row_words, 1, own.width() / 4},
           {own.tile_rows, row_words, own.rows},
           {std::int64_t{stack} * shape.tiles(), own.tile_bytes() / 4, 1},
           {weights_.bytes() / mega::place_bytes, mega::place_bytes / 4, 1}}};
      maps.push_back(detail::tensor_map(arena_.stream, start, axes, detail::MappedAs::words));
    }
  }
  if (!maps.empty()) arena_.stream.copy(maps_.data, maps.data(), bytes_of(maps_));
}

void MegakernelInstance::clear_channels() const {
  arena_.stream.fill(channels_.data, std::byte{0}, bytes_of(channels_));
}

void MegakernelInstance::launch_head(Params params, int step) const {
  params.last_phase += (step + 1) * phases() - 1;
  params.tokens[0].id = 0;
  params.greedy = false;
  params.steps = 1;
  launch_from(plan_.list.head_word, params);
}

void MegakernelInstance::launch_from(int word, Params params) const {
  params.phases = static_cast<const mega::Word*>(list_.data) + word;
  params.weights = static_cast<const unsigned char*>(weights_.start());
  params.maps = static_cast<const device::TensorMap*>(maps_.data);
  std::ranges::transform(starts_, params.channels, [&](std::int64_t start) {
    return static_cast<mega::Packet*>(channels_.data) + start;
  });
  std::copy_n(pitches_.begin(), std::size(params.pitches), params.pitches);
  kernel_.launch(arena_.stream,
                 {.grid = shape_.blocks,
                  .block = mega::block_threads,
                  .shared_bytes = static_cast<std::size_t>(plan_.shared_bytes),
                  .cooperative = true},
                 params);
}

}  // namespace kjit::models
