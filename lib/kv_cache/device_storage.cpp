#include "kv_cache/device_storage.hpp"

#include <fmt/core.h>

namespace kjit::models {
namespace {

constexpr int slot_group = -1;

TensorView one_of(const TensorView& all, int index) { return all.slice(0, index, index + 1); }

std::int64_t room_in_slot(const State::Part& part) {
  return round_up(part.shape.elements() * size_of(part.dtype), 128);
}

TensorView pages_for(const State& state, const Dims& part, const CacheLayout& layout) {
  return {nullptr,
          state.exact ? DType::bf16 : layout.dtype,
          0,
          {layout.groups[layout.group_of(state.window)].pages, part[0], page_tokens, part[1]}};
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
  std::int64_t total = slot_bytes(config) * layout.slots();
  for (const auto& [op, state] : config.states()) {
    for (const Dims& part : state.of_token) total += bytes_of(pages_for(state, part, layout));
  }
  return total;
}

DeviceStorage::DeviceStorage(Arena& arena, const ModelConfig& config, const CacheLayout& layout,
                             const DeviceStorage* owner)
    : stream_{arena.stream}, layout_{layout} {
  for (const auto& [op, state] : config.states()) {
    Kept& kept = kept_[op] = owner != nullptr ? owner->of(owner->ops_.at(ops_.size()))
                                              : Kept{layout.group_of(state.window),
                                                     std::vector<TensorView>(state.of_token.size())};
    ops_.push_back(op);
    for (std::size_t i = 0; owner == nullptr && i < kept.pages.size(); ++i) {
      const TensorView pages = pages_for(state, state.of_token[i], layout);
      arena.add(kept.pages[i], pages.dtype, pages.shape);
    }
  }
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
  if (owner == nullptr) add_host_pages(arena.context);
}

void DeviceStorage::add_host_pages(const Context& context) {
  std::map<int, std::vector<TensorView>> groups;
  for (const void* op : ops_) {
    for (const TensorView& pages : of(op).pages) groups[of(op).group].push_back(pages);
  }
  if (slots_) groups[slot_group] = {slots_};
  for (const auto& [group, tensors] : groups) {
    if (const int pages = group == slot_group ? layout_.host_slots : layout_.groups[group].host_pages)
      on_host_.try_emplace(group, context, stream_, tensors, pages);
  }
}

void DeviceStorage::copy(const TensorView& all, int from, int to) const {
  if (all) stream_.copy(one_of(all, to).data, one_of(all, from).data, bytes_of(one_of(all, from)));
}

void DeviceStorage::prepare(const Pass& pass) const {
  for (const auto& [from, to] : pass.slot_copies) {
    if (std::max(from, to) < layout_.slots()) {
      copy(slots_, from, to);
    } else if (slots_) {
      on_host_.at(slot_group).move(std::array{PageCopy{slot_group, from, to}});
    }
  }
  std::map<int, std::vector<PageCopy>> moves;
  for (const auto& [group, from, to] : pass.copies) {
    if (std::max(from, to) >= layout_.groups[group].pages) {
      moves[group].push_back({group, from, to});
      continue;
    }
    for (const auto& [op, kept] : kept_) {
      for (const TensorView& pages : kept.pages) copy(kept.group == group ? pages : TensorView{}, from, to);
    }
  }
  for (const auto& [group, pages] : on_host_) {
    if (moves.contains(group)) pages.move(moves[group]);
  }
  for (const Piece& piece : pass.pieces) {
    if (slots_ && piece.position == 0)
      stream_.fill(one_of(slots_, piece.slot).data, std::byte{0}, slots_.shape[1]);
  }
}

}  // namespace kjit::models
