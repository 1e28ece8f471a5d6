#pragma once

#include <map>

#include "kv_cache/host_pages.hpp"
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
    int group;
    std::vector<TensorView> pages;  // each [pages, heads, tokens, dim]
    std::vector<TensorView> slots;  // each with a first axis of slots
  };

  const Kept& of(const void* op) const { return kept_.at(op); }
  std::int64_t slot_bytes() const { return slots_ ? slots_.shape[1] : 0; }

  /// Makes the pass's copies, and clears the slots of sequences that begin.
  void prepare(const Pass& pass) const;

 private:
  void copy(const TensorView& all, int from, int to) const;

  void add_host_pages(const Context& context);

  const Stream& stream_;
  const CacheLayout& layout_;
  std::vector<const void*> ops_;
  std::map<const void*, Kept> kept_;
  TensorView slots_;                  // a row of bytes for each, so that one call clears or copies it
  std::map<int, HostPages> on_host_;  // by group, and at -1 the slots
};

}  // namespace kjit::models
