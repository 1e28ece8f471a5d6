// yᵀ = W xᵀ, with W unpacked in registers on its way into the tensor cores.

#include "../matrix/features.cuh"
#include "products.cuh"
#include "weight_stream.cuh"

namespace kjit::device {

/// The scales that wait until the sums are done: a row's if there are no groups, and a quantised token's.
template <class Config, int MaxWidth>
class LateScales {
  using T = typename Config::Element;
  using Writer = FeatureWriter<Config, Config::ragged>;

  // The threads that write the same tokens each fetch a few of their scales.
  KJIT_CONSTANT int sharing = group_threads / Writer::tokens_at_once;

 public:
  LateScales(const QuantLinearParams& p, int weight_tile, int first_token) {
    if constexpr (Config::group_size == 0)
      features_ = Four<T>::at(p.weight.scales, weight_tile * p.weight.scales_stride + Writer::row());
#pragma unroll
    for (int i = 0; Config::integer && i < tokens_.size; ++i) {
      const int turn = i * sharing + threadIdx.x % sharing;
      tokens_[i] =
          p.token_scales[min(first_token + Writer::column() + turn * Writer::tokens_at_once, p.x.rows - 1)];
    }
  }

  Four<float> operator()(Four<float> sums, int turn) const {
    const float token = Config::integer ? __shfl_sync(all_lanes, tokens_[turn / sharing], turn, sharing) : 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (Config::integer) sums.elements[i] = __float_as_int(sums[i]) * token;
      if constexpr (Config::group_size == 0) sums.elements[i] *= features_[i];
    }
    return sums;
  }

 private:
  Four<T> features_;
  Array<float, ceil_div(MaxWidth, group_threads)> tokens_;
};

template <class Config, int Groups, class Choices, int MaxWidth>
class QuantLinear {
  using TileSums = Sums<MaxWidth, typename Config::Sum, true>;

  KJIT_CONSTANT int block_bytes = layout_of<Config>().block_bytes();

 public:
  explicit QuantLinear(const QuantLinearParams& params) : p_{params}, pipeline_{params.schedule, params.x} {}

  void run() {
    pipeline_.run([&] { load(); }, [&] { multiply(); });
  }

 private:
  static constexpr QuantStage stage_for(int width) {
    return {layout_of<Config>(), Config::integer, width, hopper};
  }

  Tile tile_of(int job) const { return p_.schedule.tile(job, pipeline_.rank()); }

  /// A group past the last tile of weights takes that one again, and stores nothing.
  int weight_tile(Tile tile, int group) const { return min(tile.down * Groups + group, p_.weight.tiles - 1); }

  WeightStream<Config> stream_of(Tile tile, int group) const { return {p_.weight, weight_tile(tile, group)}; }

  /// One thread runs this at the pace of memory, so all that can be is known when compiling.
  template <class Width>
  void load_tile(Width width, Tile tile, Eviction eviction) {
    constexpr QuantStage shape = stage_for(Width::known);
    const Range steps = pipeline_.steps();
    const int token = tile.across * p_.schedule.span;
    const int bytes = shape.contents.bytes(Groups, p_.schedule.span);
    const WeightStream<Config> streams[] = {stream_of(tile, 0), stream_of(tile, Groups - 1)};
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      pipeline_.ring().fill(bytes, [&](const Stage& stage) {
#pragma unroll
        for (int group = 0; group < Groups; ++group)
          streams[group].load(stage, shape.contents.bytes(group, width.columns), shape, step, eviction);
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
    const int first = pipeline_.steps().begin * stage_for(p_.schedule.width).contents.inputs;
#pragma unroll
    for (int group = 0; group < Groups; ++group)
      stream_of(tile_of(pipeline_.first_job()), group).prefetch(first, p_.early_inputs);
    const Eviction eviction{p_.schedule.across.tiles <= Bands::size};
    wait_for_previous_kernel();
    with_width(Choices{}, p_.schedule.width, [&](auto width) {
      pipeline_.for_each_job([&](int job) { load_tile(width, tile_of(job), eviction); });
    });
    allow_next_kernel();
  }

  /// A thread's part of a stage's weights.
  template <int Blocks, int ScaleRows>
  struct Fetched {
    explicit Fetched(const u8* weights) {
      const auto* rows =
          reinterpret_cast<const u16*>(weights + Blocks * block_bytes) + TileSums::row_of(0) + quad();
#pragma unroll
      for (int i = 0; i < Blocks; ++i) words[i].load(weights + i * block_bytes);
#pragma unroll
      for (int i = 0; i < ScaleRows; ++i) scales[i] = {rows[i * group_rows], rows[i * group_rows + 8]};
    }

    /// What meets one half of a panel.
    Slice<Config::sparse> slice(int panel, int half) const {
      if constexpr (Config::integer) {
        return words[2 * panel + half].integers();
      } else {
        return words[panel].floats(half,
                                   scales[layout_of<Config>().group_of(panel * block_inputs + half * 32)]);
      }
    }

    Array<PackedWords<Config>, Blocks> words;
    Array<Array<u16, 2>, ScaleRows == 0 ? 1 : ScaleRows> scales;
  };

  /// One slice is unpacked while the one before it is multiplied. No product outlasts its stage, because the
  /// next turn of the loop writes the registers that it reads.
  template <class Width>
  void multiply_tile(TileSums& sums, Width width) {
    constexpr QuantStage shape = stage_for(Width::known);
    const int own_offset = shape.contents.bytes(pipeline_.group(), width.columns);
#pragma unroll 1
    for (int left = pipeline_.steps().size(); left > 0; --left) {
      const TakenStage stage = pipeline_.ring().take();
      const Fetched<shape.blocks, shape.scale_rows> weights{shared_pointer(stage.address + own_offset)};
#pragma unroll
      for (int i = 0; i < shape.contents.panels; ++i) {
        const int offset = i * width.columns * panel_row_bytes;
        multiply_slice<Config, 0>(sums.fragments, width, weights.slice(i, 0), stage.address, offset);
        finish_products<1>();
        multiply_slice<Config, 1>(sums.fragments, width, weights.slice(i, 1), stage.address, offset);
        finish_products<1>();
      }
      finish_products<0>();
      pipeline_.ring().release(stage.index);
    }
  }

  void multiply() {
    wait_for_previous_kernel();
    pipeline_.for_each_job([&](int job) {
      const Tile tile = tile_of(job);
      const Range tokens = p_.schedule.tokens_of(tile, p_.x.rows);
      const FeatureWriter<Config, Config::ragged> writer{
          p_.output, (tile.down * Groups + pipeline_.group()) * group_rows, tokens};
      const LateScales<Config, MaxWidth> scales{p_, weight_tile(tile, pipeline_.group()), tokens.begin};
      TileSums sums{};
      sums.settle();
      with_width(Choices{}, p_.schedule.width, [&](auto width) { multiply_tile(sums, width); });
      sums.settle();
      pipeline_.drain(sums, [&](const Pass& pass) { writer.write(pass, scales); });
    });
  }

  const QuantLinearParams& p_;
  Pipeline<Groups> pipeline_;
};

}  // namespace kjit::device

/// Several fit on a multiprocessor, so that one unpacks while another waits.
extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<1>::threads, kjit::device::hopper ? 4 : 2)
    quant_linear(const __grid_constant__ kjit::device::QuantLinearParams params) {
  kjit::device::QuantLinear<Config, 1, kjit::device::QuantNarrowWidths, 32>{params}.run();
}

extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<1>::threads, kjit::device::hopper ? 2 : 1)
    quant_linear_middle(const __grid_constant__ kjit::device::QuantLinearParams params) {
  kjit::device::QuantLinear<Config, 1, kjit::device::QuantMiddleWidths, 128>{params}.run();
}

extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<2>::threads, 1)
    quant_linear_wide(const __grid_constant__ kjit::device::QuantLinearParams params) {
  kjit::device::QuantLinear<Config, 2, kjit::device::QuantWideWidths, Config::max_width>{params}.run();
}
