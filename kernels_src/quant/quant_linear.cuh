// yᵀ = W xᵀ, with W unpacked in registers on its way into the tensor cores.

#include "../matrix/tile_drain.cuh"
#include "late_scales.cuh"
#include "packed_tile.cuh"

namespace kjit::device {

template <class Config, int Groups, class Choices, int MaxWidth>
class QuantLinear {
  using Products = PackedTile<Config, Groups, MaxWidth>;
  using Writer = FeatureWriter<Config, Config::ragged>;

 public:
  explicit QuantLinear(const QuantLinearParams& params) : p_{params}, pipeline_{params.schedule, params.x} {}

  void run() {
    pipeline_.run([&] { load(); }, [&] { multiply(); });
  }

 private:
  Tile tile_of(int job) const { return p_.schedule.tile(job, pipeline_.rank()); }

  /// A group past the last tile of weights takes that one again, and stores nothing.
  int weight_tile(Tile tile, int group) const { return min(tile.down * Groups + group, p_.weight.tiles - 1); }

  WeightStream<Config> stream_of(Tile tile, int group) const { return {p_.weight, weight_tile(tile, group)}; }

  /// One thread runs this at the pace of memory, so all that can be is known when compiling.
  template <class Width>
  void load_tile(Width width, Tile tile, Eviction eviction) {
    constexpr QuantStage shape = Products::stage_for(Width::known);
    const Range steps = pipeline_.steps();
    const int token = tile.across * p_.schedule.span;
    const int scaled_tokens = min(p_.schedule.span, round_up(p_.x.rows, 4) - token);
    const int bytes = shape.contents.bytes(Groups, p_.schedule.span) -
                      shape.contents.token_bytes * (p_.schedule.span - scaled_tokens);
    const WeightStream<Config> streams[] = {stream_of(tile, 0), stream_of(tile, Groups - 1)};
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      pipeline_.ring().fill(bytes, [&](const Stage& stage) {
#pragma unroll
        for (int group = 0; group < Groups; ++group)
          streams[group].load(stage, shape.offsets(group, Groups, width.columns), shape, step, eviction);
#pragma unroll
        for (int i = 0; i < shape.contents.token_bytes / 4; ++i) {
          const int group = min(step * shape.scale_rows + i, (p_.weight.inputs - 1) / fp8_group);
          stage.load_bytes(shape.x_scales_offset(Groups, width.columns) + 4 * i * width.columns,
                           reinterpret_cast<const u8*>(p_.x_scales + group * p_.x_scales_stride + token),
                           4 * scaled_tokens, Eviction{false});
        }
        const auto for_each_panel = [&](const auto& load) {
#pragma unroll
          for (int i = 0; i < shape.contents.panels; ++i)
            load(i * width.columns * panel_row_bytes, (step * shape.contents.panels + i) * panel_columns);
        };
        if (Groups > 1 && p_.schedule.paired) {
          for_each_panel([&](int offset, int column) { stage.load_for_pair(offset, p_.x, token, column); });
        } else {
          for_each_panel([&](int offset, int column) { stage.load(offset, p_.x, token, column); });
        }
      });
    }
  }

  void load() {
    const int first = pipeline_.steps().begin * Products::stage_for(p_.schedule.width).contents.inputs;
#pragma unroll
    for (int group = 0; group < Groups; ++group)
      stream_of(tile_of(pipeline_.first_job()), group).prefetch(first, p_.early_inputs);
    const Eviction eviction{p_.schedule.reads_weights_once(p_.weight.tiles * p_.weight.words_stride)};
    wait_for_previous_kernel();
    with_width(Choices{}, p_.schedule.width, [&](auto width) {
      pipeline_.for_each_job([&](int job) { load_tile(width, tile_of(job), eviction); });
    });
    allow_next_kernel();
  }

  void multiply() {
    wait_for_previous_kernel();
    pipeline_.for_each_job([&](int job) {
      const Tile tile = tile_of(job);
      const Range tokens = p_.schedule.tokens_of(tile, p_.x.rows);
      const Writer writer{p_.output, (tile.down * Groups + pipeline_.group()) * Writer::features, tokens};
      const LateScales<Config, MaxWidth> scales{
          p_.weight, weight_tile(tile, pipeline_.group()),
          [&](int column) { return p_.x_scales[min(tokens.begin + column, p_.x.rows - 1)]; }};
      TileDrain<Config, Writer, MaxWidth, false> drain{p_.output, writer, pipeline_.own_columns()};
      typename Products::TileSums sums{};
      Products::settle(sums);
      with_width(Choices{}, p_.schedule.width, [&](auto width) {
        Products::multiply(sums, pipeline_.ring(), pipeline_.steps().size(), pipeline_.group(), width);
      });
      Products::settle(sums);
      drain.template run<Config::has_snippet>(pipeline_, sums, scales);
    });
  }

  const QuantLinearParams& p_;
  Pipeline<Groups> pipeline_;
};

}  // namespace kjit::device

KJIT_PART
/// Several fit on a multiprocessor, so that one unpacks while another waits.
extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<1>::threads, kjit::device::hopper ? 4 : 2)
    quant_linear(const __grid_constant__ kjit::device::QuantLinearParams params) {
  kjit::device::QuantLinear<Config, 1, kjit::device::QuantNarrowWidths, 32>{params}.run();
}

KJIT_PART
extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<1>::threads, kjit::device::hopper ? 2 : 1)
    quant_linear_middle(const __grid_constant__ kjit::device::QuantLinearParams params) {
  kjit::device::QuantLinear<Config, 1, kjit::device::QuantMiddleWidths, 128>{params}.run();
}

KJIT_PART
extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<2>::threads, 1)
    quant_linear_wide(const __grid_constant__ kjit::device::QuantLinearParams params) {
  kjit::device::QuantLinear<Config, 2, kjit::device::QuantWideWidths, 128>{params}.run();
}
