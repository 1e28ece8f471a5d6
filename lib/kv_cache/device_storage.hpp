#pragma once

#include <map>

#include "kv_cache/page_copier.hpp"
#include "model/arena.hpp"

namespace kjit::models {

/// A model's pages and slots on the GPU.
class DeviceStorage {
 public:
  /// It allocates all that the arena has waiting. With an `owner`, its ops have that one's pages, in order.
  DeviceStorage(Arena& arena, const ModelConfig& config, const CacheLayout& layout,
                const DeviceStorage* owner = nullptr);

  static std::int64_t slot_bytes(const ModelConfig& config);

  /// Of all the pages and slots.
  static std::int64_t bytes(const ModelConfig& config, const CacheLayout& layout);

  /// One op's State.
  struct Kept {
    TensorView row_scales() const { return pages.size() > 2 ? pages[2] : TensorView{}; }

    int group;
    std::vector<TensorView> pages;    // each [pages, heads, tokens, dim]
    std::vector<TensorView> slots{};  // each with a first axis of slots
    TensorView head_scales{};         // the keys' and then the values', for FP8 with no row scales
  };

  /// Room for the layout's `wide_pages` of any layer's keys and values.
  const TensorView& wide_pages() const { return wide_pages_; }

  const Kept& of(const void* op) const { return kept_.at(op); }
  std::int64_t slot_bytes() const { return slots_ ? slots_.shape[1] : 0; }

  /// Makes the pass's copies, and clears the slots of sequences that begin.
  void prepare(const Pass& pass) const;

 private:
  std::vector<std::pair<int, TensorView*>> pages_by_size();  // with their groups
  void add_head_scales(Arena& arena, const ModelConfig& config);
  void add_copiers(const Context& context, bool owns_pages);

  const Stream& stream_;
  const CacheLayout& layout_;
  std::vector<const void*> ops_;
  std::map<const void*, Kept> kept_;
  TensorView wide_pages_;
  TensorView slots_;                   // a row of bytes for each, so that one call clears or copies it
  std::map<int, PageCopier> copiers_;  // by group, and at -1 the slots
};

}  // namespace kjit::models
