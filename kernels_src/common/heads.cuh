// A tile: the heads of one token that one warp holds in registers. Each thread has the same chunks of
// `Depth` heads, so one sine and cosine serve them all.
#pragma once

#include "finite.cuh"
#include "fp8.cuh"
#include "norm.cuh"
#include "rotary.cuh"
#include "row_scale.h"
#include "views.h"

namespace kjit::device {

template <class T, int Dim, int Depth>
class HeadTile {
  KJIT_CONSTANT int chunks = ceil_div(Dim, Chunk<T>::size);

 public:
  /// Threads across one head.
  KJIT_CONSTANT int lanes = smaller(ceil_pow2(chunks), warp_size);
  KJIT_CONSTANT int side_by_side = warp_size / lanes;
  KJIT_CONSTANT int heads = side_by_side * Depth;

  using Slice = RowSlice<T, Dim, lanes>;

  /// Shared memory of the warp's own, through which its threads see each other's chunks.
  using Exchange = Chunk<T>[Depth][side_by_side][lanes * Slice::count];

  /// Tile `index` of a token that has `total_heads`.
  HeadTile(int index, int total_heads) : first_{index * heads + column()}, total_{total_heads} {}

  static int lane() { return threadIdx.x % lanes; }
  static int column() { return threadIdx.x % warp_size / lanes; }

  /// Slots past the last head read it again, which costs less than a branch.
  void load(const InputRows& from, i64 token, bool aligned) {
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
      slices_[d] = Slice::load(from.row<const T>(token, min(head(d), total_ - 1)), lane(), aligned);
    }
  }

  void store(const OutputRows& to, i64 token, bool aligned) const {
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
      if (head(d) < total_) slices_[d].store(to.row<T>(token, head(d)), lane(), aligned);
    }
  }

  /// Stores each head over its scale, as token 0. Heads must be whole chunks, and start on 8 bytes. With
  /// `RowScales`, it finds the scales itself, and gives them to `scales` in the same way.
  template <bool RowScales>
  void store_fp8(const OutputRows& to, const auto& scales) const {
    constexpr int size = Chunk<T>::size;
    struct alignas(size) Bytes : Array<u32, size / 4> {};
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
      float scale = RowScales ? row_scale_for(largest_in(slices_[d])) : 0;
      if (head(d) >= total_) continue;
      if constexpr (RowScales) {
        if (lane() == 0) *scales.template row<bf16>(0, head(d)) = from_float<bf16>(scale);
      } else {
        scale = scales[head(d)];
      }
      const float factor = 1 / scale;
#pragma unroll
      for (int c = 0; c < Slice::count; ++c) {
        Bytes bytes{};
#pragma unroll
        for (int i = 0; i < size; ++i)
          bytes[i / 4] |= e4m3_bits(slices_[d].chunks[c][i] * factor) << (i % 4 * 8);
        if (lane() + c * lanes < chunks)
          reinterpret_cast<Bytes*>(to.row<e4m3>(0, head(d)))[lane() + c * lanes] = bytes;
      }
    }
  }

  /// For each of this thread's heads, whether that head of `others` has a NaN or an infinity.
  template <int OtherDim>
  Array<bool, Depth> flaws_in(const InputRows& others, i64 token, bool aligned) const {
    Array<bool, Depth> flaws;
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
      const auto slice = RowSlice<T, OtherDim, lanes>::load(
          others.row<const T>(token, min(head(d), total_ - 1)), lane(), aligned);
      const u32 flawed = __ballot_sync(all_lanes, !is_finite(slice));
      flaws[d] = (flawed >> column() * lanes & all_lanes >> (warp_size - lanes)) != 0;
    }
    return flaws;
  }

  void fill_where(const Array<bool, Depth>& chosen, float value) {
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
#pragma unroll
      for (int c = 0; c < Slice::count; ++c) {
        if (chosen[d]) slices_[d].chunks[c] = Chunk<T>::filled(value);
      }
    }
  }

  /// For `normalize`. `weight` may be null.
  template <bool OnePlus>
  static Slice load_weights(const T* weight, bool aligned) {
    Slice weights;
#pragma unroll
    for (int c = 0; c < Slice::count; ++c) {
      weights.chunks[c] =
          weight != nullptr ? Slice::load_chunk(weight, lane(), c, aligned) : Chunk<T>::filled(!OnePlus);
    }
    return weights;
  }

  template <bool OnePlus>
  void normalize(float epsilon, const Slice& weights) {
#pragma unroll
    for (Slice& slice : slices_) weigh<OnePlus>(slice, inverse_rms(slice, epsilon), weights);
  }

  /// The same, for a norm that is of more than the head.
  template <bool OnePlus>
  void normalize_by(float inverse, const Slice& weights) {
#pragma unroll
    for (Slice& slice : slices_) weigh<OnePlus>(slice, inverse, weights);
  }

  /// `rotator` must have been prepared for chunk `lane()`.
  template <class Config>
  void rotate(ChunkRotator<Config>& rotator, i64 position, Exchange& exchange, float gain = 1) {
    if constexpr (ChunkRotator<Config>::needs_head) publish(exchange);
#pragma unroll
    for (int c = 0; c < Slice::count; ++c) {
      if (c > 0) rotator.prepare(lane() + c * lanes);
      rotator.seek(position, gain);
      turn_chunks(rotator, c, exchange);
    }
  }

  /// The same for heads of one chunk a thread, once `rotator` has sought the position.
  template <class Config>
  void rotate(const ChunkRotator<Config>& rotator, Exchange& exchange) {
    static_assert(Slice::count == 1);
    if constexpr (ChunkRotator<Config>::needs_head) publish(exchange);
    turn_chunks(rotator, 0, exchange);
  }

  void publish(Exchange& exchange) const {
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
#pragma unroll
      for (int c = 0; c < Slice::count; ++c) exchange[d][column()][lane() + c * lanes] = slices_[d].chunks[c];
    }
    __syncwarp();
  }

 private:
  template <bool OnePlus>
  static void weigh(Slice& slice, float scale, const Slice& weights) {
#pragma unroll
    for (int c = 0; c < Slice::count; ++c)
      slice.chunks[c] = scaled<OnePlus>(slice.chunks[c], scale, weights.chunks[c]);
  }

  int head(int depth) const { return first_ + depth * side_by_side; }

  /// Compared as integers, so that NaN wins.
  static float largest_in(const Slice& slice) {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < Slice::count * Chunk<T>::size; ++i)
      bits = max(bits, __float_as_uint(slice.chunks[i / Chunk<T>::size][i % Chunk<T>::size]) & 0x7fffffff);
    return __uint_as_float(across_lanes<1, lanes>(bits, Larger{}));
  }

  template <class Config>
  void turn_chunks(const ChunkRotator<Config>& rotator, int c, const Exchange& exchange) {
#pragma unroll
    for (int d = 0; d < Depth; ++d)
      slices_[d].chunks[c] = rotator.apply(slices_[d].chunks[c], exchange[d][column()]);
  }

  int first_;
  int total_;
  Slice slices_[Depth];
};

/// Which tile of which token a warp has, when the grid's warps take them in order.
struct TileIndex {
  template <int TilesPerToken, int WarpsPerBlock>
  static TileIndex of_this_warp() {
    const u64 warp = u64{blockIdx.x} * WarpsPerBlock + warp_index();
    return {static_cast<i64>(warp / TilesPerToken), static_cast<int>(warp % TilesPerToken)};
  }

  i64 token;
  int tile;
};

}  // namespace kjit::device
