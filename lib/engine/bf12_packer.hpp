#pragma once

#include <kjit/runtime/compiler.hpp>
#include <kjit/runtime/event.hpp>

#include "model/arena.hpp"
#include "model/weight.hpp"

namespace kjit::models {

/// Packs matrices on an arena's stream. How much of one overflows is known only once it has been packed, so
/// that is seen to a matrix later, and the stream never waits for the host.
class Bf12Packer {
 public:
  /// It takes room for two of the largest of these that are in bf12.
  Bf12Packer(const Compiler& compiler, const Arena& arena, std::span<const Weight> weights);

  /// Where the next matrix is to be put, in bf16.
  void* plain() { return plain_[turn_].data(); }

  /// Puts one there from its units.
  void unpack(const TensorView& units);

  /// Packs the one that is there. `overflow` is replaced, and must stay in its place until `finish`.
  void pack(const TensorView& units, Buffer<std::byte>& overflow);

  void finish();

 private:
  struct Job {
    void* plain;
    TensorView units;
    Buffer<std::byte>* overflow;
  };

  void launch(const Job& job, std::byte* overflow);

  const Arena& arena_;
  std::optional<Module> module_;
  std::array<Buffer<std::byte>, 2> plain_;
  int turn_ = 0;
  Buffer<std::byte> counter_;
  PinnedBuffer<unsigned> overflowed_;
  Event counted_{arena_.context};
  std::optional<Job> unfinished_;
};

}  // namespace kjit::models
