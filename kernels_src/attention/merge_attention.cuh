// Each thread merges four dims of one head.

#include "../common/dependent_launch.cuh"
#include "merge_attention_params.h"
#include "partial.cuh"

namespace kjit::device {

template <class Config>
void merge_attention(const MergeAttentionParams& p) {
  using T = typename Config::Element;
  constexpr int items_per_head = Config::head_dim / 4;
  const i64 item = i64{blockIdx.x} * (Config::warps * warp_size) + threadIdx.x;
  const i64 sequence = item / items_per_head / Config::heads;
  const int head = item / items_per_head % Config::heads;
  const int first_dim = item % items_per_head * 4;

  allow_next_kernel();
  wait_for_previous_kernel();
  if (sequence >= p.batch) return;
  Partial total;
  for (int first = 0; first < p.count; first += 4) {
    // Reading the last part again and masking it, in place of a branch, lets four loads fly at once.
    total.merge(merge_partials<4>(4, 1, [&](int i) {
      const int part = min(first + i, p.count - 1);
      const auto x = Four<T>::at(p.parts.row<const T>(part, sequence, head), first_dim);
      const float level = *p.part_lse.row<const float>(part, sequence, head) * log2_e;
      const bool counts = (first + i < p.count) & !(level < lowest_level);
      const auto value = [&](int d) { return __int_as_float(__float_as_int(x[d]) & -int{counts}); };
      return Partial{
          {value(0), value(1), value(2), value(3)}, counts ? level : lowest_level, counts ? 1.0F : 0};
    }));
  }
  total.store_output(p.output.row<T>(sequence, head) + first_dim, 1);
  if (first_dim == 0 && p.lse.data != nullptr) *p.lse.row<float>(sequence, head) = total.log_sum_exp();
}

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(Config::warps * 32)
    merge_attention(const __grid_constant__ kjit::device::MergeAttentionParams params) {
  kjit::device::merge_attention<Config>(params);
}
