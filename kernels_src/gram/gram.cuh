// H += XᵀX, a tile of the upper triangle at a time.

#include "../matrix/pipeline.cuh"
#include "gram_params.h"
#include "packed.cuh"
#include "prepare.cuh"

namespace kjit::device {

template <class Config>
class Gram {
  using T = typename Config::Operand;
  using Operand = Panels<true>;

  KJIT_CONSTANT bool split = same_type<typename Config::Element, float>;
  KJIT_CONSTANT int side = ceil_div(Config::columns, gram_tile);

 public:
  explicit Gram(const GramParams& params) : p_{params}, pipeline_{params.schedule, params.x} {}

  void run() {
    pipeline_.run([&] { load(); }, [&] { multiply(); });
  }

 private:
  /// In H. Where a pair hangs over the rectangle's edge, the lower block gets a tile outside H.
  Tile tile_of(int job, int rank) const {
    const FoldedTriangle triangle{side};
    const Tile folded = p_.schedule.tile(job, rank);
    return folded.down < triangle.down() ? triangle.unfold(folded) : Tile{side, side};
  }

  void load() {
    const Range steps = pipeline_.steps();
    wait_for_previous_kernel();
    pipeline_.for_each_job([&](int job) {
      const Tile tile = tile_of(job, pipeline_.rank());
      const bool shared = p_.schedule.paired && tile_of(job, pipeline_.rank() ^ 1).across == tile.across;
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        pipeline_.ring().fill(p_.schedule.stage_bytes, [&](const Stage& stage) {
          const int row = step * gram_step_rows;
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const int column = tile.across * gram_tile + half * panel_columns;
            if (shared) {
              stage.load_for_pair(half * Operand::bytes, p_.x, row, column);
            } else {
              stage.load(half * Operand::bytes, p_.x, row, column);
            }
            stage.load((2 + half) * Operand::bytes, p_.x, row, tile.down * gram_tile + half * panel_columns);
          }
        });
      }
    });
    allow_next_kernel();
  }

  void multiply_stage(Sums<gram_tile>& sums, u32 stage, bool first) const {
    const Operand a{stage + pipeline_.group() * Operand::bytes};
    const Operand b{stage + 2 * Operand::bytes};
    const auto product = [&](int a_slice, int b_slice, bool anew) {
      sums.template multiply<T>(FixedWidth<gram_tile>{}, a, a_slice, b, b_slice, anew);
    };
    if constexpr (split) {
      // Odd slices hold the remainders. Their small products go first, while the sums are small too.
#pragma unroll
      for (int s = 0; s < Operand::slices; ++s) product(s, s ^ 1, first && s == 0);
#pragma unroll
      for (int s = 0; s < Operand::slices; s += 2) product(s, s, false);
    } else {
#pragma unroll
      for (int s = 0; s < Operand::slices; ++s) product(s, s, first && s == 0);
    }
  }

  /// Tensor cores truncate each term that they add, so they only ever sum a short run of rows. On the
  /// diagonal all terms have one sign, and their losses do not cancel.
  static int run_steps_of(Tile tile) { return tile.down == tile.across ? 1 : split ? 2 : 4; }

  void multiply() {
    wait_for_previous_kernel();
    pipeline_.for_each_job([&](int job) {
      const Tile tile = tile_of(job, pipeline_.rank());
      const int run_steps = run_steps_of(tile);
      Sums<gram_tile> total{};
#pragma unroll 1
      for (int left = pipeline_.steps().size(); left > 0; left -= run_steps) {
        Sums<gram_tile> run;
        run.consume(pipeline_.ring(), min(left, run_steps),
                    [&](u32 stage, bool first) { multiply_stage(run, stage, first); });
        run.settle();
        total += run;
      }
      pipeline_.drain(total, [&](const Pass& pass) { add_to_packed(tile, pass); });
    });
  }

  /// No other thread of the launch adds to the same element, so the order is fixed. The add is atomic only
  /// because nothing then has to wait for the old value.
  void add_to_packed(Tile tile, const Pass& pass) const {
    constexpr int rows_at_once = group_threads / group_rows;
    const int place = threadIdx.x % group_rows;
    const int column = tile.across * gram_tile + pipeline_.group() * group_rows + place;
    if (column >= Config::columns) return;
    const float column_scale = split ? p_.scales[column] : 1.0F;
    const int first = pass.first + threadIdx.x % group_threads / group_rows;
    const Range own{pass.own.begin, min(pass.own.end, column + 1 - tile.down * gram_tile)};
    Array<float, pass_columns / rows_at_once> values;
#pragma unroll
    for (int i = 0; i < values.size; ++i) {
      const int index = first + i * rows_at_once;
      values[i] = pass.column(index - pass.first)[place];
      if (split && index < own.end)
        values[i] = values[i] * p_.scales[tile.down * gram_tile + index] * column_scale;
    }
    int row = tile.down * gram_tile + first;
    float* element = p_.packed + packed_row(row, Config::columns) + column;
#pragma unroll
    for (int i = 0; i < values.size; ++i, row += rows_at_once) {
      if (own.holds(first + i * rows_at_once))
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(element), "f"(values[i]) : "memory");
      element += 2 * (Config::columns - row) - 3;  // two rows on
    }
  }

  const GramParams& p_;
  Pipeline<2> pipeline_;
};

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<2>::threads, 1)
    gram(const __grid_constant__ kjit::device::GramParams params) {
  kjit::device::Gram<Config>{params}.run();
}

extern "C" __global__ void __launch_bounds__(kjit::device::gram_prepare_threads)
    gram_prepare(const __grid_constant__ kjit::device::GramPrepareParams params) {
  kjit::device::prepare_strip<Config>(params);
}

// The rest serve GramAccumulator. They are here so that a bundle of the op has them too.

extern "C" __global__ void gram_expand(const float* packed, int first_row, int rows, float* full,
                                       long long stride) {
  kjit::device::expand_block(packed, Config::columns, {first_row, first_row + rows}, full, stride);
}

extern "C" __global__ void gram_diagonal(const float* packed, float* diagonal) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column < Config::columns)
    diagonal[column] = packed[kjit::device::packed_row(column, Config::columns) + column];
}

extern "C" __global__ void gram_merge(float* packed, const float* other) {
  const long long index = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index < kjit::device::packed_row(Config::columns, Config::columns) + Config::columns)
    packed[index] += other[index];
}
