// Each warp finds the largest of a row of Config::width, with cooperative groups.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

namespace cg = cooperative_groups;

__global__ void row_max(const float* rows, float* largest) {
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  float own = -INFINITY;
  for (uint32_t i = warp.thread_rank(); i < Config::width; i += warp.size())
    own = fmaxf(own, rows[blockIdx.x * Config::width + i]);
  own = cg::reduce(warp, own, cg::greater<float>());
  if (warp.thread_rank() == 0) largest[blockIdx.x] = own;
}
