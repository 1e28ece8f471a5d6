#include "models/engines/device_memory.hpp"

#include "core/math.hpp"

namespace kjit::models {
namespace {

TensorView one_of(const TensorView& all, int index) { return all.slice(0, index, index + 1); }

/// With no data yet.
DeviceMemory::Slots slots_of(const Delta& step, std::int64_t count, int device) {
  return {{nullptr, DType::bf16, device, {count, step.conv_width - 1, step.channels()}},
          {nullptr, DType::f32, device, {count, step.value_heads, step.key_dim, step.value_dim}}};
}

std::int64_t room_in_slot(const TensorView& part) {
  return round_up(part.strides[0] * size_of(part.dtype), 128);
}

std::int64_t room_in_slot(const Delta& step) {
  const DeviceMemory::Slots parts = slots_of(step, 1, host_device);
  return room_in_slot(parts.recent) + room_in_slot(parts.state);
}

Dims shape_of_pages(const Attention& step, const CacheLayout& layout) {
  return {layout.groups[layout.group_of(step)].pages, step.kv_heads, page_tokens, step.head_dim};
}

}  // namespace

std::int64_t DeviceMemory::slot_bytes(const ModelConfig& config) {
  std::int64_t total = 0;
  for (const Delta* step : config.steps_of<Delta>()) total += room_in_slot(*step);
  return total;
}

std::int64_t DeviceMemory::bytes(const ModelConfig& config, const CacheLayout& layout) {
  std::int64_t total = slot_bytes(config) * (layout.sequences + layout.spare_slots);
  for (const Attention* step : config.steps_of<Attention>())
    total += (step->valueless ? 1 : 2) * shape_of_pages(*step, layout).elements() *
             static_cast<std::int64_t>(size_of(layout.dtype));
  return total;
}

DeviceMemory::DeviceMemory(Arena& arena, const ModelConfig& config, const CacheLayout& layout)
    : stream_{arena.stream}, sequences_{layout.sequences} {
  for (const Attention* step : config.steps_of<Attention>()) {
    Pages& pages = pages_[step];
    pages.group = layout.group_of(*step);
    const Dims shape = shape_of_pages(*step, layout);
    arena.add(pages.keys, layout.dtype, shape);
    if (!step->valueless) arena.add(pages.values, layout.dtype, shape);
  }
  std::int64_t slot_bytes = 0;
  for (const Delta* step : config.steps_of<Delta>()) {
    places_in_slot_[step] = slot_bytes;
    slot_bytes += room_in_slot(*step);
  }
  if (slot_bytes > 0) arena.add(slots_, DType::u8, {layout.sequences + layout.spare_slots, slot_bytes});
}

DeviceMemory::Slots DeviceMemory::operator[](const Delta& step) const {
  Slots slots = slots_of(step, sequences_, slots_.device);
  std::byte* next = static_cast<std::byte*>(slots_.data) + places_in_slot_.at(&step);
  for (TensorView* part : {&slots.recent, &slots.state}) {
    part->data = next;
    next += room_in_slot(*part);
    part->strides[0] = slots_.shape[1] / static_cast<std::int64_t>(size_of(part->dtype));
  }
  return slots;
}

void DeviceMemory::copy(const TensorView& all, int from, int to) const {
  stream_.copy(one_of(all, to).data, one_of(all, from).data, bytes_of(one_of(all, from)));
}

void DeviceMemory::prepare(const Pass& pass) const {
  for (const auto& [group, from, to] : pass.copies) {
    for (const auto& [step, pages] : pages_) {
      if (pages.group != group) continue;
      copy(pages.keys, from, to);
      if (pages.values) copy(pages.values, from, to);
    }
  }
  for (const Piece& piece : pass.pieces) {
    if (slots_ && piece.position == 0)
      stream_.fill(one_of(slots_, piece.slot).data, std::byte{0}, slots_.shape[1]);
  }
}

void DeviceMemory::copy_slot(int from, int to) const {
  if (slots_) copy(slots_, from, to);
}

}  // namespace kjit::models
