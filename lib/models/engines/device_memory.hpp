#pragma once

#include <map>

#include "models/cache_layout.hpp"
#include "models/engines/arena.hpp"
#include "models/pass.hpp"

namespace kjit::models {

/// A cache's pages and slots on the GPU.
class DeviceMemory {
 public:
  /// The arena is yet to allocate them.
  DeviceMemory(Arena& arena, const ModelConfig& config, const CacheLayout& layout);

  static std::int64_t slot_bytes(const ModelConfig& config);

  /// Of all the pages and slots.
  static std::int64_t bytes(const ModelConfig& config, const CacheLayout& layout);

  struct Pages {
    int group;
    TensorView keys;  // [pages, KV heads, tokens, dim]
    TensorView values;
  };

  struct Slots {
    TensorView recent;  // inputs of the convolution
    TensorView state;
  };

  const Pages& operator[](const Attention& step) const { return pages_.at(&step); }
  Slots operator[](const Delta& step) const;  // the sequences'
  std::int64_t slot_bytes() const { return slots_ ? slots_.shape[1] : 0; }

  /// Copies the pass's shared pages, and clears the slots of sequences that begin.
  void prepare(const Pass& pass) const;

  void copy_slot(int from, int to) const;

 private:
  void copy(const TensorView& all, int from, int to) const;

  const Stream& stream_;
  int sequences_;
  std::map<const Attention*, Pages> pages_;
  TensorView slots_;  // a row of bytes for each, so that one call clears or copies it
  std::map<const Delta*, std::int64_t> places_in_slot_;
};

}  // namespace kjit::models
