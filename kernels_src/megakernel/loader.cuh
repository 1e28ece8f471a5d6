// The warp that streams a step's weights and keys into the ring. It knows them all in advance, so memory
// stays busy while the workers wait for each other.
#pragma once

#include "block.cuh"

namespace kjit::device::megakernel {

class Loader {
 public:
  explicit Loader(Block& block) : block_{block} {}

  void load_step() {
#pragma unroll 1
    for (const Layer& layer : block_.shared.layers) {
      if (attends(layer)) {
        load_matrix<AttentionShape::In>(layer.mixer_in.weight);
        load_keys(layer.attention);
        load_matrix<AttentionShape::Out>(layer.mixer_out.weight);
      } else {
        load_matrix<DeltaShape::In>(layer.mixer_in.weight);
        load_matrix<DeltaShape::Out>(layer.mixer_out.weight);
      }
      load_matrix<MlpIn>(layer.mlp_in.weight);
      load_matrix<MlpOut>(layer.mlp_out.weight);
    }
    load_matrix<Head>(block_.p.head);
  }

 private:
  int flight(int index, int stages) const {
    return index >= Config::stages && stages - index > 4 ? block_.p.knobs[1] : block_.p.knobs[0];
  }

  template <class Shape>
  void load_matrix(const void* weight) {
    const Share share = Shape::share();
    const int rows = share.count * Shape::rows_per_output;
    const int stages = Shape::stages_for(rows);
#pragma unroll 1
    for (int index = 0; index < stages; ++index) {
      const int strip = index % Shape::strips;
      const int first_row = index / Shape::strips * stage_rows;
      const int its_rows = min(rows - first_row, stage_rows);
      const int bytes = 2 * Shape::width_of(strip);
      const bf16* source = static_cast<const bf16*>(weight) + strip * Shape::strip_columns +
                           i64{Shape::row_of(share.first, first_row + lane())} * Shape::inputs;
      const auto load = [&](const Stage& stage) {
        stage.load_bytes(lane() * 2 * stage_columns, reinterpret_cast<const u8*>(source), bytes, read_once_);
      };
      const u32 limit = flight(index, stages);
      const Stage stage = block_.ring.claim();
      if (lane() == 0) stage.full.arrive_expecting(its_rows * bytes);
#pragma unroll 1
      for (int late = limit % 8 == 0; late < 2; ++late) {
        block_.ring.wait_for_earlier(limit / 8 + 1 - late);
        if ((lane() >= limit % 8) == late && lane() < its_rows) load(stage);
        __syncwarp();
      }
      __syncwarp();
    }
  }

  /// The step's own key is still to be made. It and the rest of its tile become zeros.
  void load_keys(const AttentionLayer& layer) {
    using Shape = AttentionShape;
    constexpr int pieces = Config::padded_dim / 8;
    const KeyShare share = Shape::share(block_.position);
    const i64 head = i64{share.head} * block_.p.context * Config::head_dim;
#pragma unroll 1
    for (int done = 0; done < share.tiles.count; done += Shape::stage_tiles) {
      const int first_key = (share.tiles.first + done) * tile_keys;
      const int rows = min(share.tiles.count - done, Shape::stage_tiles) * tile_keys;
      const Stage stage = block_.ring.claim();
      block_.ring.wait_for_earlier(
          ceil_div(flight(done / Shape::stage_tiles, share.tiles.count / Shape::stage_tiles), 8));
#pragma unroll 4
      for (u32 i = lane(); i < rows * pieces; i += warp_size) {
        const int row = i / pieces;
        const int dim = i % pieces * 8;
        const u32 to = stage.address + row / tile_keys * 2 * Shape::tile_bytes +
                       TilePlace<Config>{row % tile_keys, 2 * dim}.in(0, 0, 0);
        const i64 from = head + i64{first_key + row} * Config::head_dim + dim;
        const bool present = first_key + row < block_.position && dim < Config::head_dim;
        copy_async<16>(to, static_cast<const bf16*>(layer.keys) + from, present);
        copy_async<16>(to + Shape::tile_bytes, static_cast<const bf16*>(layer.values) + from, present);
      }
      stage.full.expect_copies();
      __syncwarp();
      if (lane() == 0) stage.full.arrive();
    }
  }

  Block& block_;
  Eviction read_once_{true};
};

}  // namespace kjit::device::megakernel
