// yᵀ = W xᵀ, with W unpacked in registers on its way into the tensor cores.

#include "../matrix/features.cuh"
#include "../quant/products.cuh"
#include "quant_linear_params.h"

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

  KJIT_CONSTANT int block_bytes = layout_of<Config>().block_words() * 4;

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

  /// Equal pieces of memory, one after the other.
  struct Run {
    const u8* piece(int index) const { return static_cast<const u8*>(start) + index * piece_bytes; }

    const void* start;
    int piece_bytes;
    int pieces;
  };

  Run blocks_of(int tile) const {
    return {p_.weight.words + tile * p_.weight.words_stride, block_bytes,
            ceil_div(p_.weight.inputs, block_inputs)};
  }

  Run scales_of(int tile) const {
    return {p_.weight.scales + tile * p_.weight.scales_stride, scale_row_bytes,
            layout_of<Config>().groups(p_.weight.inputs)};
  }

  /// Past the end, the last piece stands in. It is valid, and x is zero there.
  static void load_pieces(const Stage& stage, int offset, const Run& run, int first, int count,
                          Eviction eviction) {
    if (first + count <= run.pieces)
      return stage.load_bytes(offset, run.piece(first), count * run.piece_bytes, eviction);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      stage.load_bytes(offset + i * run.piece_bytes, run.piece(min(first + i, run.pieces - 1)),
                       run.piece_bytes, eviction);
    }
  }

  void load_step(const Stage& stage, const QuantStage& shape, Tile tile, int step, Eviction eviction) const {
    const int width = p_.schedule.width;
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const int offset = shape.contents.bytes(group, width);
      const int own = weight_tile(tile, group);
      load_pieces(stage, offset, blocks_of(own), step * shape.blocks, shape.blocks, eviction);
      if constexpr (Config::group_size != 0) {
        load_pieces(stage, offset + shape.blocks * block_bytes, scales_of(own),
                    layout_of<Config>().group_of(step * shape.contents.inputs), shape.scale_rows, eviction);
      }
    }
#pragma unroll 1
    for (int panel = 0; panel < shape.contents.panels; ++panel) {
      const int offset = panel * width * panel_row_bytes;
      const int column = (step * shape.contents.panels + panel) * panel_columns;
      if (p_.schedule.paired) {
        stage.load_for_pair(offset, p_.x, tile.across * width, column);
      } else {
        stage.load(offset, p_.x, tile.across * width, column);
      }
    }
  }

  void prefetch(const QuantStage& shape, Tile tile, Range steps) const {
    const int first = steps.begin * shape.contents.inputs;
    const int last = min(steps.end * shape.contents.inputs, p_.weight.inputs) - 1;
    const auto fetch = [](const Run& run, int from, int to) {
      prefetch_bytes(run.piece(from), (to - from + 1) * run.piece_bytes);
    };
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const int own = weight_tile(tile, group);
      fetch(scales_of(own), layout_of<Config>().group_of(first), layout_of<Config>().group_of(last));
      fetch(blocks_of(own), first / block_inputs, last / block_inputs);
    }
  }

  void load() {
    const Range steps = pipeline_.steps();
    const QuantStage shape = stage_for(p_.schedule.width);
    const Eviction eviction{p_.schedule.across.tiles <= Bands::size};
    if (p_.early_steps > 0) {
      prefetch(shape, tile_of(pipeline_.first_job()),
               {steps.begin, min(steps.begin + p_.early_steps, steps.end)});
    }
    wait_for_previous_kernel();
    pipeline_.for_each_job([&](int job) {
      const Tile tile = tile_of(job);
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        pipeline_.ring().fill(shape.contents.bytes(Groups, p_.schedule.width),
                              [&](const Stage& stage) { load_step(stage, shape, tile, step, eviction); });
      }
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
      const Ring::Taken stage = pipeline_.ring().take();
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
      const int token = tile.across * p_.schedule.width;
      const FeatureWriter<Config, Config::ragged> writer{
          p_.output, (tile.down * Groups + pipeline_.group()) * group_rows, token, p_.x.rows};
      const LateScales<Config, MaxWidth> scales{p_, weight_tile(tile, pipeline_.group()), token};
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
