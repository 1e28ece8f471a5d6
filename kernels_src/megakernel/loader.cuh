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
        load_matrix<AttentionShape::In>(layer.mixer_in);
        load_keys(layer.attention);
        load_matrix<AttentionShape::Out>(layer.mixer_out);
      } else {
        load_matrix<DeltaShape::In>(layer.mixer_in);
        load_matrix<DeltaShape::Out>(layer.mixer_out);
      }
      load_matrix<MlpIn>(layer.mlp_in);
      load_matrix<MlpOut>(layer.mlp_out);
    }
    load_matrix<Head>({block_.p.head});
  }

 private:
  /// A thread for each of a stage's rows.
  template <class Shape>
  void load_matrix(const Matrix& matrix) {
    const Share share = Shape::share();
    const int lane = fresh_lane();
    const int rows = share.count * Shape::rows_per_output;
#pragma unroll 1
    for (u32 index = 0; index < Shape::stages_for(rows); ++index) {
      const int strip = index % Shape::strips;
      const int first_row = index / Shape::strips * stage_rows;
      const int its_rows = min(rows - first_row, stage_rows);
      const int bytes = 2 * Shape::width_of(strip);
      const i64 first =
          i64{Shape::row_of(share.first, first_row + lane)} * Shape::inputs + strip * Shape::strip_columns;
      const Stage stage = block_.ring.claim();
      stage.full.arrive_expecting(lane < its_rows ? bytes : 0);
      if (lane < its_rows)
        stage.load_bytes(lane * 2 * stage_columns, static_cast<const u8*>(matrix.weight) + 2 * first, bytes,
                         read_once_);
      __syncwarp();
    }
  }

  /// The step's own key is still to be made. It and the rest of its tile become zeros.
  void load_keys(const AttentionLayer& layer) {
    using Shape = AttentionShape;
    using Copier = TileCopier<Config>;
    const Copier copier;
    const KeyShare share = Shape::share(block_.position);
#pragma unroll 1
    for (int done = 0; done < share.tiles.count; done += Shape::stage_tiles) {
      const Stage stage = block_.ring.claim();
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
      stage.full.arrive_after_copies();
    }
  }

  Block& block_;
  Eviction read_once_{true};
};

}  // namespace kjit::device::megakernel
