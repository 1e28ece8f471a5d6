// Attention over some of the keys, in a form that can be merged with attention over others.
#pragma once

#include "../common/fast_math.cuh"
#include "../common/four.cuh"

namespace kjit::device {

/// The level of no keys. It is finite, so that the difference of two is not NaN.
KJIT_CONSTANT float lowest_level = -3.4028234e38F;

/// The score of a key that is not attended to.
inline float hidden_score() { return -__int_as_float(0x7f800000); }

template <class Config>
KJIT_CONSTANT bool hides_early_keys = Config::window > 0 || Config::first_key > 0;

/// Four of a head's dims. With each key weighted by 2^(score - level): the sum of the values, and of the
/// weights.
struct Partial {
  /// In memory a head is a record: its sums for every dim, then the level and the weight, padded to 16 bytes.
  template <int Dim>
  static Partial load(const float* record, int first_dim) {
    const float2 tail = *reinterpret_cast<const float2*>(record + Dim);
    return {*reinterpret_cast<const float4*>(record + first_dim), tail.x, tail.y};
  }

  template <int Dim>
  void store(float* record, int first_dim) const {
    *reinterpret_cast<float4*>(record + first_dim) = sum;
    if (first_dim == 0) *reinterpret_cast<float2*>(record + Dim) = {level, weight};
  }

  /// Moves to a level that is no lower.
  void raise(float new_level) {
    const float factor = fast_exp2(level - new_level);
    *this = {{sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor}, new_level, weight * factor};
  }

  /// For a part whose level is no higher.
  void add(Partial other) {
    other.raise(level);
    sum = {sum.x + other.sum.x, sum.y + other.sum.y, sum.z + other.sum.z, sum.w + other.sum.w};
    weight += other.weight;
  }

  void merge(const Partial& other) {
    raise(fmaxf(level, other.level));
    add(other);
  }

  void add_sink(float score) { merge({{}, score * log2_e, 1}); }

  /// The result, which is zero for no keys.
  template <class T>
  Four<T> output(float scale = 1) const {
    const float factor = weight == 0 ? 0 : __fdividef(scale, weight);
    return Four<T>::round({sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor});
  }

  template <class T>
  void store_output(T* four, float scale) const {
    *reinterpret_cast<Four<T>*>(four) = output<T>(scale);
  }

  float log_sum_exp() const { return (level + __log2f(weight)) * ln_2; }

  float4 sum = {0, 0, 0, 0};
  float level = lowest_level;
  float weight = 0;
};

/// Merges `load(0)` to `load(count - 1)`, in an order that depends on the count alone. `lanes` neighbouring
/// threads, a power of two, share the work, and the first gets the result. Each has `Depth` loads in flight.
template <int Depth, class Load>
Partial merge_partials(int count, int lanes, const Load& load) {
  Partial total;
#pragma unroll 1
  for (int first = threadIdx.x & (lanes - 1); first < count; first += lanes * Depth) {
    Partial parts[Depth];
    float level = total.level;
#pragma unroll
    for (int i = 0; i < Depth; ++i) {
      if (first + i * lanes < count) parts[i] = load(first + i * lanes);
    }
#pragma unroll
    for (const Partial& part : parts) level = fmaxf(level, part.level);
    total.raise(level);
#pragma unroll
    for (const Partial& part : parts) total.add(part);
  }
#pragma unroll 1
  for (int half = lanes / 2; half > 0; half /= 2) {
    const auto swap = [half](float value) { return __shfl_xor_sync(all_lanes, value, half); };
    const float4 sum = total.sum;
    const Partial other{
        {swap(sum.x), swap(sum.y), swap(sum.z), swap(sum.w)}, swap(total.level), swap(total.weight)};
    total.merge(other);
  }
  return total;
}

/// The logarithm of how many lanes merge `count` parts with four loads each.
inline int log_lanes_for(int count) { return min(32 - __clz((count - 1) / 4), 5); }

}  // namespace kjit::device
