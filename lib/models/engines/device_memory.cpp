#include "models/engines/device_memory.hpp"

namespace kjit::models {
namespace {

TensorView one_of(const TensorView& all, int index) { return all.slice(0, index, index + 1); }

}  // namespace

DeviceMemory::DeviceMemory(Arena& arena, const ModelConfig& config, const CacheLayout& layout)
    : stream_{arena.stream} {
  for (const Attention* step : config.steps_of<Attention>()) {
    Pages& pages = pages_[step];
    pages.group = layout.group_of(*step);
    const Dims shape{layout.groups[pages.group].pages, step->kv_heads, page_tokens, step->head_dim};
    arena.add(pages.keys, layout.dtype, shape);
    arena.add(pages.values, layout.dtype, shape);
  }
  for (const Delta* step : config.steps_of<Delta>()) {
    Slots& slots = slots_[step];
    arena.add(slots.recent, DType::bf16, {layout.sequences, step->conv_width - 1, step->channels()});
    arena.add(slots.state, DType::f32, {layout.sequences, step->value_heads, step->key_dim, step->value_dim});
  }
}

void DeviceMemory::copy(const TensorView& all, int from, int to) const {
  stream_.copy(one_of(all, to).data, one_of(all, from).data, bytes_of(one_of(all, from)));
}

void DeviceMemory::prepare(const Pass& pass) const {
  for (const auto& [group, from, to] : pass.copies) {
    for (const auto& [step, pages] : pages_) {
      if (pages.group != group) continue;
      copy(pages.keys, from, to);
      copy(pages.values, from, to);
    }
  }
  for (const Piece& piece : pass.pieces) {
    if (piece.position > 0) continue;
    for (const auto& [step, slots] : slots_) {
      for (const TensorView& own : {one_of(slots.recent, piece.slot), one_of(slots.state, piece.slot)})
        stream_.fill(own.data, std::byte{0}, bytes_of(own));
    }
  }
}

void DeviceMemory::copy_slot(int from, int to) const {
  for (const auto& [step, slots] : slots_) {
    copy(slots.recent, from, to);
    copy(slots.state, from, to);
  }
}

}  // namespace kjit::models
