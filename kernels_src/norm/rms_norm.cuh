// Config::threads_per_row threads hold a row in registers, so it is read once.

#include "../common/dependent_launch.cuh"
#include "../common/norm.cuh"
#include "../common/rounding.cuh"
#include "rms_norm_params.h"

namespace kjit::device {

template <class T>
Chunk<T> rounded_sum(const Chunk<T>& a, const Chunk<T>& b) {
  typename Chunk<T>::Floats sum;
#pragma unroll
  for (int i = 0; i < sum.size; ++i) sum[i] = __fadd_rn(a[i], b[i]);
  return Chunk<T>::round(sum);
}

/// `weight()` loads a chunk, if there is one.
template <class Config, class T, class Weight>
Chunk<T> normalized(const Chunk<T>& x, float scale, const Weight& weight) {
  if constexpr (Config::weighted) {
    return scaled<Config::one_plus>(x, scale, weight());
  } else {
    return scaled(x, scale);
  }
}

/// Over each run of `Threads`. It is called as `group_sum` is.
template <int Threads>
u32 largest_in_row(u32 bits) {
  bits = across_lanes<1, smaller(Threads, warp_size)>(bits, Larger{});
  if constexpr (Threads > warp_size) {
    constexpr int warps = Threads / warp_size;
    __shared__ u32 of_warps[warp_size];
    const int warp = threadIdx.x / warp_size;
    of_warps[warp] = bits;
    __syncthreads();
    bits = __reduce_max_sync(all_lanes, of_warps[warp / warps * warps + lane_index() % warps]);
  }
  return bits;
}

/// As `quant_linear` would round this row. `y` is null for threads that only take part.
template <class Config, class T, int Width, int Threads>
void store_as_fp8(const RowSlice<T, Width, Threads>& row, uint2* y, float* scales, i64 scales_stride) {
  const int thread = threadIdx.x % Threads;
  Rounding rounding;
  if constexpr (Config::group_size == 0) {
    u32 bits = 0;
#pragma unroll
    for (const Chunk<T>& chunk : row.chunks) bits = max(bits, largest_bits(chunk));
    rounding = Rounding::of_largest<T>(largest_in_row<Threads>(bits), largest_e4m3);
  }
#pragma unroll
  for (int c = 0; c < row.count; ++c) {
    const int index = c * Threads + thread;
    if constexpr (Config::group_size != 0) rounding = fp8_group_rounding(row.chunks[c]);
    if (y == nullptr || !row.whole(index * row.size)) continue;
    y[index] = rounding.to_e4m3(row.chunks[c]);
    if (Config::group_size == 0 ? index == 0 : index % fp8_group_lanes == 0)
      scales[index / fp8_group_lanes * scales_stride] = rounding.scale;
  }
}

template <class Config>
void rms_norm(const RmsNormParams& p, float* scratch) {
  using T = typename Config::Element;
  constexpr int threads = Config::threads_per_row;
  using Slice = RowSlice<T, Config::hidden, threads>;
  // Fetched beside x, weights cost no second trip to memory, but a wide row leaves them no registers.
  constexpr bool early_weights = Config::weighted && Slice::count <= 4;

  const int thread = threadIdx.x % threads;
  const i64 own_row = i64{blockIdx.x} * (Config::warps * warp_size / threads) + threadIdx.x / threads;
  // Threads past the last row are needed for the sum. They read the last row, and store nothing.
  const bool live = own_row < p.rows;
  const i64 row = live ? own_row : p.rows - 1;
  const i64 outer = p.inner_rows == 1 ? row : row / p.inner_rows;
  const i64 inner = row - outer * p.inner_rows;
  const T* weight = static_cast<const T*>(p.weight);

  allow_next_kernel();
  if (early_weights && own_row == 0) {
#pragma unroll
    for (int c = 0; c < Slice::count; ++c)
      prefetch_into_l2(weight + min((c * threads + thread) * Chunk<T>::size, Config::hidden - 1));
  }
  wait_for_previous_kernel();
  Slice x = Slice::load(p.x.row<const T>(outer, inner), thread, p.aligned);
  const Slice w = early_weights ? Slice::load(weight, thread, p.aligned) : Slice{};
  if constexpr (Config::post_norm) {
    const float scale = inverse_rms(x, Config::epsilon, scratch + Config::warps * warp_size);
#pragma unroll
    for (int c = 0; c < Slice::count; ++c) {
      x.chunks[c] = normalized<Config>(x.chunks[c], scale, [&] {
        return Slice::load_chunk(static_cast<const T*>(p.post_weight), thread, c, p.aligned);
      });
    }
  }
  if constexpr (Config::residual) {
    const T* residual = p.residual.row<const T>(outer, inner);
#pragma unroll
    for (int c = 0; c < Slice::count; ++c) {
      x.chunks[c] = rounded_sum(x.chunks[c], Slice::load_chunk(residual, thread, c, p.aligned));
      if constexpr (Config::scaled_sum) x.chunks[c] = scaled(x.chunks[c], *p.sum_scale);
    }
    if (live) x.store(p.sum.row<T>(outer, inner), thread, p.aligned);
  }

  const float scale = inverse_rms(x, Config::epsilon, scratch);
  if (!live && !Config::fp8) return;
#pragma unroll
  for (int c = 0; c < Slice::count; ++c) {
    x.chunks[c] = normalized<Config>(x.chunks[c], scale, [&] {
      return early_weights ? w.chunks[c] : Slice::load_chunk(weight, thread, c, p.aligned);
    });
    if (!Config::fp8) Slice::store_chunk(p.y.row<T>(outer, inner), thread, c, p.aligned, x.chunks[c]);
  }
  if constexpr (Config::fp8)
    store_as_fp8<Config>(x, live ? reinterpret_cast<uint2*>(p.y.row<u8>(outer, inner)) : nullptr,
                         p.scales + row, p.scales_stride);
}

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(Config::warps * 32)
    rms_norm(const __grid_constant__ kjit::device::RmsNormParams params) {
  __shared__ float scratch[Config::warps * 32 * (Config::post_norm ? 2 : 1)];
  kjit::device::rms_norm<Config>(params, scratch);
}
