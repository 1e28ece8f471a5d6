// A pass as the ops read it on the device: one block of integers, which one copy brings there.
#pragma once

#include <compare>

#include "kv_cache/layout.hpp"
#include "kv_cache/pass.hpp"
#include "model/arena.hpp"

namespace kjit::models {

/// All that a pass's launches depend on.
struct BatchShape {
  auto operator<=>(const BatchShape&) const = default;

  int tokens;
  int sequences;
  int pages;    // in a row of a page table
  int singles;  // so many of the first sequences have one token each, and may attend as such
  Reach reach = Reach::near;
  bool snapshots = false;  // some sequence keeps its recurrent state after each token
  int sharing = 0;      // so many of the first tokens attend to shared keys apart: the singles, all, or none
  bool widens = false;  // the sequences after the singles attend to their keys widened from FP8
  int aside = 0;  // multiprocessors for their attention, or with none for shared keys, beside the singles'
};

struct DeviceBatch {
  struct Group {
    TensorView places;  // of each token's key: page * page_tokens + row
    TensorView table;
  };

  /// The first sequence of a run brings the tokens of all to their common keys, and the others bring none.
  struct Shared {
    TensorView offsets;
    TensorView lengths;
    TensorView own_lengths;  // this and the next: of the keys that follow those
    TensorView own_table;
  };

  device::PassInputs as_params(int group = 0) const;

  BatchShape shape;
  TensorView tokens;
  TensorView positions;
  TensorView offsets;
  TensorView lengths;
  TensorView slots;
  TensorView shifts;
  TensorView keep;  // this and the next, if the shape has snapshots
  TensorView snapshots;
  std::vector<Group> groups;
  Shared shared;          // if the shape has any sharing
  TensorView wide_table;  // if it widens
  std::int64_t size = 0;
};

class BatchInputs {
 public:
  /// The arena is yet to allocate it.
  BatchInputs(Arena& arena, const CacheLayout& layout);

  BatchShape shape_of(const Pass& pass) const;

  /// For a step of decoding, so that a few graphs serve all.
  BatchShape padded_shape_of(const Pass& pass) const;

  /// Each pass fits one of these.
  std::array<BatchShape, 3> largest() const;

  DeviceBatch view(const BatchShape& shape) const { return lay_out(shape, memory_); }

  void upload(const Pass& pass, const BatchShape& shape);

 private:
  DeviceBatch lay_out(const BatchShape& shape, const TensorView& block) const;
  bool widens(const Pass& pass) const;
  void fill_shared(const Pass& pass, const DeviceBatch& batch) const;

  const Stream& stream_;
  const CacheLayout& layout_;
  TensorView memory_;
  std::vector<int> host_;
};

}  // namespace kjit::models
