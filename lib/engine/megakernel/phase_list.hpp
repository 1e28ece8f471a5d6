// A model's steps as the megakernel's phases. This needs no GPU.
#pragma once

#include <array>
#include <compare>

#include "engine/device_weights.hpp"
#include "engine/megakernel/block_room.hpp"
#include "kernels_src/megakernel/params.h"
#include "kv_cache/device_storage.hpp"

namespace kjit::models {

/// What a megakernel is specialised for, beside its model.
struct MegakernelShape {
  auto operator<=>(const MegakernelShape&) const = default;

  int blocks;
  int width = 1;  // the most tokens in a pass
  Reach reach = Reach::near;
  bool traced = false;      // even idle marks would slow a small model by 3%
  std::vector<int> taps{};  // this and the next, as in CacheLayout
  DType cache_dtype = DType::bf16;
};

/// Where the phases' operands are.
struct Placement {
  const DeviceWeights& weights;
  const DeviceStorage& storage;
  TensorView page_tables;  // [sequences, groups, pages]
};

/// The tensor maps that a shape of packed matrices shares: one for each of its arrays.
struct PackedMaps {
  bool operator==(const PackedMaps&) const = default;

  WeightFormat format;
  Dims shape;
  int stack;
};

struct PhaseList {
  /// With no placement the operands are null, and all else is the same. Throws Unavailable, with the reason,
  /// for a step that the megakernel cannot serve.
  static PhaseList of(const ModelConfig& config, BlockRoom room, const MegakernelShape& shape,
                      const Placement* placement);

  int phases = 0;
  std::vector<device::megakernel::Word> words;
  int head_word = 0;             // where a screened head begins
  std::string kinds;             // as C++
  std::vector<PackedMaps> maps;  // on Hopper
  int scratch_bytes = 0;
  int top_k = 1;  // the most experts that a token takes
  std::array<int, device::megakernel::channel_count>
      packets{};  // in a token's row, where a channel has those
};

}  // namespace kjit::models
