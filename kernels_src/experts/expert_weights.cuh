// A job's weights in either form: how they are loaded, what else a stage holds, and how they are multiplied.
#pragma once

#include "../matrix/plain_tile.cuh"
#include "../quant/late_scales.cuh"
#include "../quant/packed_tile.cuh"
#include "picks.cuh"

namespace kjit::device {

template <class Config, int Groups, int MaxWidth, bool Packed = Config::packed>
class ExpertWeights : public PlainTile<Config, Groups> {
  using Products = PlainTile<Config, Groups>;
  using Writer = FeatureWriter<Config>;

 public:
  using TileSums = Sums<MaxWidth>;

  KJIT_CONSTANT int most_columns = MaxWidth;

  static constexpr StageContents contents(int width) {
    const int depth = Products::depth_of(width);
    return {depth, depth * panel_columns, depth * Products::group_bytes};
  }

  static constexpr int x_panel_offset(int panel, int width) {
    return panel * Products::pair_bytes(width) + Products::x_offset;
  }

  ExpertWeights(const ExpertLayerParams& p, const ExpertJob& job)
      : p_{p},
        first_row_{job.expert * p.output.features * (Config::gated ? 2 : 1) +
                   job.down * Groups * Writer::features} {}

  void prefetch(int inputs) const {
#pragma unroll 1
    for (int column = 0; column < min(inputs, p_.plain.columns); column += panel_columns)
      for_each_part([&](int /*offset*/, int row) { prefetch_panel(p_.plain, row, column); });
  }

  template <class Width>
  void load(const Stage& stage, Width width, int step, Eviction eviction) const {
    constexpr int depth = Products::depth_of(Width::known);
#pragma unroll
    for (int d = 0; d < depth; ++d) {
      for_each_part([&](int offset, int row) {
        stage.load(d * Products::pair_bytes(width.columns) + offset, p_.plain, row,
                   (step * depth + d) * panel_columns, eviction);
      });
    }
  }

  static void settle(TileSums& sums) { sums.settle(); }

  template <class ScaleOfColumn>
  auto late_scales(int /*group*/, const ScaleOfColumn& /*scale_of*/) const {
    return [](const Four<float>& sums, int /*turn*/, int /*half*/) { return sums; };
  }

 private:
  template <class Visit>
  void for_each_part(const Visit& visit) const {
    Products::for_each_part(first_row_, p_.output.features, visit);
  }

  const ExpertLayerParams& p_;
  int first_row_;
};

template <class Config, int Groups, int MaxWidth>
class ExpertWeights<Config, Groups, MaxWidth, true> : public PackedTile<Config, Groups, MaxWidth> {
  using Products = PackedTile<Config, Groups, MaxWidth>;

 public:
  KJIT_CONSTANT int most_columns = MaxWidth;

  static constexpr StageContents contents(int width) { return Products::stage_for(width).contents; }
  static constexpr int x_panel_offset(int panel, int width) { return panel * width * panel_row_bytes; }
  static constexpr int x_scales_offset(int width) {
    return Products::stage_for(width).x_scales_offset(Groups, width);
  }

  ExpertWeights(const ExpertLayerParams& p, const ExpertJob& job) : packed_{p.packed}, job_{job} {}

  void prefetch(int inputs) const {
#pragma unroll
    for (int group = 0; group < Groups; ++group) stream_of(group).prefetch(0, inputs);
  }

  template <class Width>
  void load(const Stage& stage, Width width, int step, Eviction eviction) const {
    constexpr QuantStage shape = Products::stage_for(Width::known);
#pragma unroll
    for (int group = 0; group < Groups; ++group)
      stream_of(group).load(stage, shape.offsets(group, Groups, width.columns), shape, step, eviction);
  }

  template <class ScaleOfColumn>
  LateScales<Config, MaxWidth> late_scales(int group, const ScaleOfColumn& scale_of) const {
    return {packed_, tile_of(group), scale_of};
  }

 private:
  /// A group past the expert's last tile takes that one again, and stores nothing.
  int tile_of(int group) const {
    return job_.expert * packed_.tiles + min(job_.down * Groups + group, packed_.tiles - 1);
  }

  WeightStream<Config> stream_of(int group) const { return {packed_, tile_of(group)}; }

  const PackedOperand& packed_;
  const ExpertJob& job_;
};

/// Calls `visit(offset in a stage, all rows' scales)` for each of a step's groups of rounded inputs. Past the
/// end, the last stands in.
template <class Config, class Weights, class Width, class Visit>
void for_each_scale_row(const ExpertLayerParams& p, Width width, int step, const Visit& visit) {
  constexpr int groups = Weights::contents(Width::known).token_bytes / 4;
#pragma unroll
  for (int i = 0; i < groups; ++i)
    visit(Weights::x_scales_offset(width.columns) + 4 * i * width.columns,
          p.x_scales + min(step * groups + i, (Config::inputs - 1) / fp8_group) * p.x_scales_stride);
}

}  // namespace kjit::device
