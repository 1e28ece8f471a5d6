// Takes a tile's sums to y. Each pass would wait for its own residual, so that is loaded some passes ahead.
#pragma once

#include "features.cuh"

namespace kjit::device {

/// With `Early`, there are registers for the first passes' during the products. It is made before those.
template <class Config, class Writer, int MaxWidth, bool Early>
class TileDrain {
  KJIT_CONSTANT bool looks_ahead =
      hopper && Config::residual && !Config::has_snippet && sizeof(typename Config::Output) == 2;
  KJIT_CONSTANT int passes = ceil_div(MaxWidth, pass_columns);
  KJIT_CONSTANT int depth = smaller(passes, MaxWidth == widest_product ? 4 : 2);

 public:
  /// The block has these `columns` of each tile.
  TileDrain(const LayerOutput& p, const Writer& writer, Range columns) : writer_{writer}, columns_{columns} {
    if constexpr (looks_ahead && passes > depth) writer.template prefetch_residual<MaxWidth>(p, columns);
    if constexpr (looks_ahead && Early) load_first();
  }

  /// If `Rolled`, there is one copy of the code for all passes.
  template <bool Rolled, class AnyPipeline, class TileSums, class Scale>
  void run(AnyPipeline& pipeline, TileSums& sums, const Scale& scale) {
    if constexpr (looks_ahead) {
      if constexpr (!Early) load_first();
      pipeline.drain(sums, [&](const Pass& pass) {
        auto& residual = ahead_[pass.first / pass_columns % depth];
        writer_.write(pass, scale, writer_.token_of(), residual);
        if (const int later = pass.first + depth * pass_columns; later < MaxWidth)
          residual = writer_.residual_of(later, columns_);
      });
    } else {
      pipeline.template drain<Rolled>(sums, [&](const Pass& pass) { writer_.write(pass, scale); });
    }
  }

 private:
  /// With splits, the block's first pass may be any.
  void load_first() {
    const int first = columns_.begin / pass_columns;
#pragma unroll
    for (int i = 0; i < depth; ++i)
      ahead_[i] = writer_.residual_of((first + ((i - first) & (depth - 1))) * pass_columns, columns_);
  }

  const Writer& writer_;
  Range columns_;
  Array<typename Writer::Residual, depth> ahead_;
};

}  // namespace kjit::device
