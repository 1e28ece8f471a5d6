// Rotary embedding of a head held in registers.
//
// Angles are 64-bit fractions of a turn. Their product with a position wraps at exactly one turn, so a
// distant position is as accurate as a near one, which an f32 angle is not.
//
// Config gives head_dim, rotary_dim, pairing_dim, interleaved, rotary_scale and `turns`: each element's angle
// per position, negated for the first of a pair. So that a warp's loads coalesce, that table holds the first
// two elements of every chunk, then the next two of every chunk, and so on.
#pragma once

#include "chunk.cuh"

namespace kjit::device {

struct Rotation {
  float cos;
  float sin;
};

/// The rotation by `phase` / 2^32 turns, as accurately as T can show.
template <class T>
Rotation rotation_by(u32 phase) {
  if constexpr (sizeof(T) == 2) {
    const float radians = __fmul_rn(static_cast<float>(static_cast<int>(phase)), 0x1.921fb6p-30F);
    return {__cosf(radians), __sinf(radians)};
  } else {
    // Taking out whole quarter turns first leaves all of a float's digits to the rest.
    const u32 quarters = (phase + (1U << 29)) >> 30;
    Rotation rest;
    sincospif(static_cast<float>(static_cast<int>(phase - (quarters << 30))) * 0x1p-31F, &rest.sin,
              &rest.cos);
    if (quarters & 1) rest = {-rest.sin, rest.cos};
    return quarters & 2 ? Rotation{-rest.cos, -rest.sin} : rest;
  }
}

template <class Config>
alignas(16) __device__ const auto turns_table = Config::turns;

/// Turns one chunk of any number of heads that share a position.
template <class Config>
class ChunkRotator {
  using T = typename Config::Element;
  KJIT_CONSTANT int size = Chunk<T>::size;
  KJIT_CONSTANT int chunks = Config::turns.size / size;
  KJIT_CONSTANT int half = Config::pairing_dim / 2;

 public:
  /// Whether `apply` reads the head from memory, because partners lie in other chunks.
  KJIT_CONSTANT bool needs_head = !Config::interleaved;

  /// Reads only constants, so it may run before the previous kernel ends.
  void prepare(int chunk_index) {
    first_ = chunk_index * size;
#pragma unroll
    for (int i = 0; i < size; i += 2) {
      const auto two =
          __ldg(reinterpret_cast<const ulonglong2*>(&turns_table<Config>) + i / 2 * chunks + chunk_index);
      turns_[i] = two.x;
      turns_[i + 1] = two.y;
    }
  }

  /// What turns is also multiplied by `gain`.
  void seek(i64 position, float gain = 1) {
    const float scale = Config::rotary_scale * gain;
#pragma unroll
    for (int i = 0; i < size; ++i) {
      const Rotation unit = rotation_by<T>(static_cast<u64>(position) * turns_[i] >> 32);
      rotations_[i] = {__fmul_rn(unit.cos, scale), __fmul_rn(unit.sin, scale)};
    }
  }

  /// Keeps the compiler from putting off the work of `seek` until it is needed.
  void settle() {
#pragma unroll
    for (Rotation& rotation : rotations_) asm volatile("" : "+f"(rotation.cos), "+f"(rotation.sin));
  }

  Chunk<T> apply(const Chunk<T>& own, const Chunk<T>* head) const {
    const auto partners = partners_of(own, head);
    typename Chunk<T>::Floats turned;
#pragma unroll
    for (int i = 0; i < size; ++i) {
      const float value = __fmaf_rn(own[i], rotations_[i].cos, __fmul_rn(partners[i], rotations_[i].sin));
      turned[i] = rotates(first_ + i) ? value : own[i];
    }
    return Chunk<T>::round(turned);
  }

 private:
  static bool rotates(int element) {
    if (Config::rotary_dim == Config::head_dim) return true;
    if (Config::interleaved) return element < Config::rotary_dim;
    return (element < half ? element : element - half) < Config::rotary_dim / 2;
  }

  static int partner_of(int element) { return element < half ? element + half : element - half; }

  typename Chunk<T>::Floats partners_of(const Chunk<T>& own, const Chunk<T>* head) const {
    typename Chunk<T>::Floats partners;
    if constexpr (Config::interleaved || half % size == 0) {
      const Chunk<T> other = Config::interleaved ? own : head[partner_of(first_) / size];
#pragma unroll
      for (int i = 0; i < size; ++i) partners[i] = other[Config::interleaved ? i ^ 1 : i];
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i)
        partners[i] = to_float(reinterpret_cast<const T*>(head)[partner_of(first_ + i)]);
    }
    return partners;
  }

  int first_;
  u64 turns_[size];
  Rotation rotations_[size];
};

template <class Config>
float query_gain(i64 position) {
  if constexpr (Config::query_growth == 0) return 1;
  return 1 + Config::query_growth * log1pf(static_cast<float>(max(position, 0LL) / Config::growth_period));
}

}  // namespace kjit::device
