// yᵀ = W xᵀ. With the weights as the product's rows, a tile can be as narrow as the batch.

#include "bf12_tile.cuh"
#include "tile_drain.cuh"

namespace kjit::device {

template <class Config, int Groups, class Choices, int MaxWidth, class AnyRing = Ring>
class Linear {
  KJIT_CONSTANT int tile_groups = AnyRing::takes_turns ? 1 : Groups;
  using Products = Either<Config::bf12, Bf12Tile<Config, tile_groups>, PlainTile<Config, tile_groups>>;

  KJIT_CONSTANT int group_features = FeatureWriter<Config>::features;

 public:
  explicit Linear(const LinearParams& params)
      : p_{params}, pipeline_{params.schedule, params.weight, params.x} {}

  void run() {
    pipeline_.run([&] { load(); }, [&] { multiply(); });
  }

 private:
  Tile tile_of(int job) const { return p_.schedule.tile(job, pipeline_.rank()); }
  static int first_feature(Tile tile, int group) {
    return (tile.down * tile_groups + group) * group_features;
  }

  template <class Visit>
  void for_each_part(Tile tile, const Visit& visit) const {
    Products::for_each_part(first_feature(tile, 0), p_.output.features, visit);
  }

  void load_pair(const Stage& stage, int start, Tile tile, int panel, Eviction eviction) const {
    for_each_part(
        tile, [&](int offset, int row) { Products::load(stage, start + offset, p_, row, panel, eviction); });
    const int column = panel * panel_columns;
    const int token = tile.across * p_.schedule.span;
    if (p_.schedule.paired) return stage.load_for_pair(start + Products::x_offset, p_.x, token, column);
    stage.load(start + Products::x_offset, p_.x, token, column);
  }

  void load() {
    if constexpr (Config::bf12) prefetch_tensor_map(p_.headers);
    const Range steps = pipeline_.steps();
    const int depth = Products::depth_of(p_.schedule.width);
    const Tile first = tile_of(pipeline_.first_job());
    const Eviction eviction{p_.schedule.reads_weights_once(2LL * p_.weight.rows * p_.weight.columns)};
    for (int panel = 0; panel < min(p_.early_panels, steps.size() * depth); ++panel) {
      for_each_part(
          first, [&](int /*offset*/, int row) { Products::prefetch(p_, row, steps.begin * depth + panel); });
    }
    wait_for_previous_kernel();
    allow_next_kernel();
    pipeline_.for_each_job([&](int job) {
      const Tile tile = tile_of(job);
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        pipeline_.ring().fill(depth * Products::loaded_bytes(p_.schedule.span), [&](const Stage& stage) {
#pragma unroll 1
          for (int d = 0; d < depth; ++d)
            load_pair(stage, d * Products::pair_bytes(p_.schedule.width), tile, step * depth + d, eviction);
        });
      }
    });
  }

  void multiply() {
    wait_for_previous_kernel();
    pipeline_.for_each_job([&](int job) {
      if constexpr (AnyRing::takes_turns) {
        if (!pipeline_.ring().begin_job(pipeline_.group(), pipeline_.is_last(job))) return;
      }
      const int group = AnyRing::takes_turns ? 0 : pipeline_.group();
      const Tile tile = tile_of(job);
      const FeatureWriter<Config> writer{p_.output, first_feature(tile, group),
                                         p_.schedule.tokens_of(tile, p_.x.rows)};
      TileDrain < Config, FeatureWriter<Config>, MaxWidth,
          !Config::bf12 || Groups<3> drain{p_.output, writer, pipeline_.own_columns()};
      typename Products::template TileSums<MaxWidth> sums{};
      sums.settle();
      with_width(Choices{}, p_.schedule.width, [&](auto width) {
        Products::multiply(sums, pipeline_.ring(), pipeline_.steps().size(), group, width);
      });
      sums.settle();
      // One copy of a snippet compiles sooner, but beside products every instruction counts.
      drain.template run<Config::has_snippet && !AnyRing::takes_turns>(pipeline_, sums, Unscaled{});
    });
  }

  const LinearParams& p_;
  Pipeline<Groups, loading_threads, AnyRing> pipeline_;
};

}  // namespace kjit::device

KJIT_PART
/// Small enough for the next kernel to start beside it.
extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<1>::threads, 2)
    linear(const __grid_constant__ kjit::device::LinearParams params) {
  kjit::device::Linear<Config, 1, kjit::device::NarrowWidths, 128>{params}.run();
}

KJIT_PART
extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<2>::threads, 1)
    linear_wide(const __grid_constant__ kjit::device::LinearParams params) {
  kjit::device::Linear<Config, 2, kjit::device::WideWidths, 128>{params}.run();
}

KJIT_PART
#if KJIT_HOPPER
extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<2>::threads, 1)
    linear_widest(const __grid_constant__ kjit::device::LinearParams params) {
  kjit::device::Linear<Config, 2, kjit::device::WidestWidths, 256>{params}.run();
}
#endif
