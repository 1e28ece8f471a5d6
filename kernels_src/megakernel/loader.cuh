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
        if (block_.p.knobs[3]) prefetch_state(layer.delta);
        load_matrix<DeltaShape::In>(layer.mixer_in.weight);
        load_matrix<DeltaShape::Out>(layer.mixer_out.weight);
      }
      load_matrix<MlpIn>(layer.mlp_in.weight);
      load_matrix<MlpOut>(layer.mlp_out.weight);
    }
    load_matrix<Head>(block_.p.head);
  }

 private:
  Stage claim(int index, int stages) {
    const Stage stage = block_.ring.claim();
    const int k = block_.p.knobs[0];
    if (k < 256) {
      block_.ring.wait_for_earlier(index >= Config::stages && stages - index > 4 ? k >> 4 : k & 15);
    } else {
      block_.ring.wait_for_earlier(k >> 4 & 15);
      if (!block_.ring.is_drained(k >> 8)) block_.ring.wait_for_earlier(k & 15);
    }
    return stage;
  }

  template <class Shape>
  void load_matrix(const void* weight) {
    const Share share = Shape::share();
    const int rows = share.count * Shape::rows_per_output;
    const int stages = Shape::stages_for(rows);
#pragma unroll 1
    for (u32 index = 0; index < stages; ++index) {
      const int strip = index % Shape::strips;
      const int first_row = index / Shape::strips * stage_rows;
      const int its_rows = min(rows - first_row, stage_rows);
      const int bytes = 2 * Shape::width_of(strip);
      int first_output = share.first + first_row / Shape::rows_per_output;
      if (block_.p.knobs[5] && Shape::outputs_per_block > 500)
        first_output = min((first_row * Config::blocks + blockIdx.x * 8), Config::vocabulary - 8);
      const bf16* first =
          static_cast<const bf16*>(weight) + i64{first_output} * Shape::inputs + strip * Shape::strip_columns;
      const Stage stage = claim(index, stages);
      if (elected()) {
        stage.full.arrive_expecting(its_rows * bytes);
#pragma unroll
        for (int row = 0; row < stage_rows; ++row) {
          const bf16* source = first + i64{Shape::row_of(0, row)} * Shape::inputs;
          if (row < its_rows)
            stage.load_bytes(row * 2 * stage_columns, reinterpret_cast<const u8*>(source), bytes, read_once_);
        }
      }
      __syncwarp();
    }
  }

  void prefetch_state(const DeltaLayer& layer) const {
    constexpr int bytes = 4 * DeltaShape::outputs * Config::key_dim;
    const Share share = Share::of(bytes, Share::size_for(bytes, Config::blocks, 128), blockIdx.x);
    if (share.count > 0 && elected())
      prefetch_bytes(reinterpret_cast<const u8*>(layer.state) + share.first, share.count);
  }

  /// The step's own key is still to be made. It and the rest of its tile become zeros.
  void load_keys(const AttentionLayer& layer) {
    using Shape = AttentionShape;
    using Copier = TileCopier<Config>;
    const Copier copier;
    const KeyShare share = Shape::share(block_.position);
#pragma unroll 1
    for (int done = 0; done < share.tiles.count; done += Shape::stage_tiles) {
      const Stage stage = claim(done / Shape::stage_tiles, share.tiles.count / Shape::stage_tiles);
#pragma unroll 1
      for (int i = 0; i < 2 * min(share.tiles.count - done, Shape::stage_tiles); ++i) {
        const int key = (share.tiles.first + done + i / 2) * tile_keys + Copier::own_row();
        const bf16* piece = static_cast<const bf16*>(i % 2 == 0 ? layer.keys : layer.values) +
                            (i64{share.head} * block_.p.context + key) * Config::head_dim + Copier::own_dim();
#pragma unroll
        for (int row = 0; row < tile_keys; row += Copier::rows_at_once)
          copier.copy(stage.address + i * Shape::tile_bytes, row, piece + row * Config::head_dim,
                      row < block_.position - key);
      }
      stage.full.expect_copies();
      __syncwarp();
      if (lane() == 0) stage.full.arrive();
    }
  }

  Block& block_;
  Eviction read_once_{block_.p.knobs[6] == 0};
};

}  // namespace kjit::device::megakernel
