#include "kv_cache/device_storage.hpp"

#include <fmt/core.h>

namespace kjit::models {
namespace {

constexpr int slot_group = -1;

TensorView one_of(const TensorView& all, int index) { return all.slice(0, index, index + 1); }

std::int64_t room_in_slot(const State::Part& part) {
  return round_up(part.shape.elements() * size_of(part.dtype), 128);
}

/// Any row scales come last.
std::vector<TensorView> pages_for(const State& state, const CacheLayout& layout) {
  std::vector<TensorView> all;
  const auto add = [&](DType dtype, std::int64_t heads, std::int64_t dim) {
    all.push_back(
        {nullptr, dtype, 0, {layout.groups[layout.group_of(state.window)].pages, heads, page_tokens, dim}});
  };
  for (const Dims& part : state.of_token) add(state.format.dtype(layout.dtype), part[0], part[1]);
  if (!all.empty() && state.format.has_row_scales(layout.dtype)) add(DType::bf16, state.of_token[0][0], 2);
  return all;
}

TensorView wide_pages_for(const ModelConfig& config, const CacheLayout& layout) {
  int width = 0;
  for (const Attention* step : config.ops_of<Attention>()) width = std::max(width, step->key_rows());
  return {nullptr, DType::bf16, 0, {2, layout.wide_pages, page_tokens, width}};
}

}  // namespace

std::int64_t DeviceStorage::slot_bytes(const ModelConfig& config) {
  std::int64_t total = 0;
  for (const auto& [op, state] : config.states()) {
    for (const State::Part& part : state.of_sequence) total += room_in_slot(part);
  }
  return total;
}

std::int64_t DeviceStorage::bytes(const ModelConfig& config, const CacheLayout& layout) {
  std::int64_t total = slot_bytes(config) * layout.slots() + bytes_of(wide_pages_for(config, layout));
  for (const auto& [op, state] : config.states()) {
    for (const TensorView& pages : pages_for(state, layout)) total += bytes_of(pages);
  }
  return total;
}

DeviceStorage::DeviceStorage(Arena& arena, const ModelConfig& config, const CacheLayout& layout,
                             const DeviceStorage* owner)
    : stream_{arena.stream}, layout_{layout} {
  for (const auto& [op, state] : config.states()) {
    kept_[op] = owner != nullptr ? owner->of(owner->ops_.at(ops_.size()))
                                 : Kept{layout.group_of(state.window), pages_for(state, layout)};
    ops_.push_back(op);
  }
  if (owner == nullptr) {
    for (const auto& [group, pages] : pages_by_size()) arena.add(*pages, pages->dtype, pages->shape);
  }
  if (layout.wide_pages > 0) arena.add(wide_pages_, DType::bf16, wide_pages_for(config, layout).shape);
  if (config.is_recurrent()) arena.add(slots_, DType::u8, {layout.slots(), slot_bytes(config)});
  arena.allocate(fmt::format("a cache of {} tokens in {} sequences", layout.tokens, layout.sequences));

  auto* next = static_cast<std::byte*>(slots_.data);
  for (const auto& [op, state] : config.states()) {
    for (const State::Part& part : state.of_sequence) {
      std::vector<std::int64_t> shape{layout.slots()};
      shape.insert(shape.end(), part.shape.begin(), part.shape.end());
      TensorView& view =
          kept_[op].slots.emplace_back(TensorView{next, part.dtype, slots_.device, Dims{shape}});
      view.strides[0] = slot_bytes() / static_cast<std::int64_t>(size_of(part.dtype));
      next += room_in_slot(part);
    }
  }
  if (layout.dtype == DType::e4m3) add_head_scales(arena, config);
  add_copiers(arena.context, owner == nullptr);
}

/// Tensors of one size lie together, so that one copy moves a page of each.
std::vector<std::pair<int, TensorView*>> DeviceStorage::pages_by_size() {
  std::vector<std::pair<int, TensorView*>> all;
  for (const void* op : ops_) {
    for (TensorView& pages : kept_[op].pages) all.emplace_back(kept_[op].group, &pages);
  }
  std::ranges::stable_sort(all, {}, [](const auto& each) {
    return std::pair{each.first, bytes_of(*each.second)};
  });
  return all;
}

void DeviceStorage::add_head_scales(Arena& arena, const ModelConfig& config) {
  for (const auto& [op, state] : config.states()) {
    std::vector<float> scales = state.format.key_scales;
    if (scales.empty()) continue;
    scales.insert(scales.end(), state.format.value_scales.begin(), state.format.value_scales.end());
    arena.add(kept_[op].head_scales, DType::f32, {scales.size()});
    arena.allocate("the cache's scales");
    stream_.copy(kept_[op].head_scales.data, scales.data(), scales.size() * sizeof(float));
  }
}

void DeviceStorage::add_copiers(const Context& context, bool owns_pages) {
  std::map<int, std::vector<TensorView>> groups;
  for (const auto& [group, pages] : pages_by_size()) groups[group].push_back(*pages);
  if (slots_) groups[slot_group] = {slots_};
  for (const auto& [group, tensors] : groups) {
    const int on_host = group == slot_group ? layout_.host_slots : layout_.groups[group].host_pages;
    copiers_.try_emplace(group, context, stream_, tensors, owns_pages ? on_host : 0);
  }
}

void DeviceStorage::prepare(const Pass& pass) const {
  std::map<int, std::vector<PageCopy>> moves;
  for (const auto& [from, to] : pass.slot_copies) moves[slot_group].push_back({slot_group, from, to});
  for (const PageCopy& copy : pass.copies) moves[copy.group].push_back(copy);
  for (const auto& [group, copier] : copiers_) {
    if (pass.pieces.empty()) copier.settle();
    if (moves.contains(group)) copier.move(moves[group]);
  }
  for (const Piece& piece : pass.pieces) {
    if (slots_ && piece.position == 0)
      stream_.fill(one_of(slots_, piece.slot).data, std::byte{0}, slots_.shape[1]);
  }
}

}  // namespace kjit::models
