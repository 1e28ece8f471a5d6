// Each warp turns one tile of heads.

#include "../common/dependent_launch.cuh"
#include "../common/heads.cuh"
#include "rope_params.h"

namespace kjit::device {

template <class Config>
void rope(const RopeParams& p) {
  using Tile = HeadTile<typename Config::Element, Config::head_dim, Config::heads_per_thread>;
  __shared__ typename Tile::Exchange exchange[Config::warps];

  const auto [token, index] = TileIndex::of_this_warp<ceil_div(Config::heads, Tile::heads), Config::warps>();
  allow_next_kernel();
  if (token >= p.tokens) return;
  Tile tile{index, Config::heads};
  ChunkRotator<Config> rotator;
  rotator.prepare(Tile::lane());

  wait_for_previous_kernel();
  const i64 position = p.positions[token];
  tile.load(p.x, token, p.aligned);
  tile.rotate(rotator, position, exchange[threadIdx.x / warp_size]);
  tile.store(p.y, token, p.aligned);
}

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(Config::warps * 32)
    rope(const __grid_constant__ kjit::device::RopeParams params) {
  kjit::device::rope<Config>(params);
}
