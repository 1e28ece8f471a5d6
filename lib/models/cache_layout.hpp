#pragma once

#include <kjit/models/model.hpp>

#include "kernels_src/models/page.h"
#include "models/config.hpp"

namespace kjit::models {

inline constexpr int page_tokens = device::page_tokens;
inline constexpr int max_sequences = 1 << 16;

/// What a Decoder or a Scheduler may ask of its cache beyond the public options.
struct CacheExtras {
  int spare_slots = 0;
  bool batch_invariant = false;  // of the composed engine's ops
};

/// A cache's options, checked and filled in, and the pages that they come to.
struct CacheLayout {
  CacheLayout(const ModelConfig& config, const CacheOptions& options, const CacheExtras& extras = {});

  /// Layers with the same window number their pages alike, and so share a table.
  struct Group {
    int window;
    int pages;
    bool roomy;  // it has all that its windows can ever hold
  };

  int group_of(const Attention& attention) const;
  int pages_per_sequence() const;

  int sequences;
  int spare_slots;  // of recurrent state, after the sequences'
  int max_context;
  int tokens = 0;
  DType dtype;
  int chunk;
  bool batch_invariant;
  bool recurrent;
  std::vector<Group> groups;
};

}  // namespace kjit::models
