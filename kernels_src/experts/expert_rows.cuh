// Two ways to bring a job's rows of x into stages, beside its weights. Columns past those rows may get
// anything, since their sums are not stored.
#pragma once

#include "expert_weights.cuh"

namespace kjit::device {

/// From rows that lie in the jobs' order, or for the first layer from a lone token, by TMA where
/// there is one.
template <class Config, int Groups, class Weights>
struct SortedRows {
  using Block = Pipeline<Groups>;

  static int x_row(const Picks& /*picks*/, const ExpertJob& job, int column) {
    return Config::is_first ? 0 : min(job.rows.begin + column, job.rows.end - 1);
  }

  template <class Width>
  static void load_tile(const ExpertLayerParams& p, Ring& ring, const ExpertJob& job, Width width,
                        const Matrix& x) {
    constexpr StageContents contents = Weights::contents(Width::known);
    const Weights weights{p, job};
    const Eviction eviction{job.alone};
    const int row = x_row(p.picks, job, 0);
    const int scaled = round_up(job.rows.size(), row_alignment);
    constexpr int parts = copies_for(Width::known);
    const int bytes = Groups * contents.weight_bytes +
                      parts * contents.panels * x.panel_rows * panel_row_bytes +
                      contents.token_bytes * scaled;
#pragma unroll 1
    for (int step = 0; step < ceil_div(Config::inputs, contents.inputs); ++step) {
      ring.fill(bytes, [&](const Stage& stage) {
        weights.load(stage, width, step, eviction);
#pragma unroll
        for (int i = 0; i < parts * contents.panels; ++i) {
          const int panel = i / parts;
          const int above = i % parts * (Width::known / parts);
          stage.load(Weights::x_panel_offset(panel, width.columns) + above * panel_row_bytes, x, row + above,
                     (step * contents.panels + panel) * panel_columns);
        }
        if constexpr (Config::rounded) {
          for_each_scale_row<Config, Weights>(p, width, step, [&](int offset, const float* scales) {
            stage.load_bytes(offset, reinterpret_cast<const u8*>(scales + row), 4 * scaled, Eviction{false});
          });
        }
      });
    }
  }
};

/// For stages that threads have copied into.
struct CopiedRing : Ring {
  using Ring::Ring;

  TakenStage take() {
    const TakenStage stage = Ring::take();
    order_for_products();
    return stage;
  }
};

/// From the tokens' own rows, by threads, since TMA cannot gather.
template <class Config, int Groups, class Weights>
struct GatheredRows {
  KJIT_CONSTANT int loaders = hopper && Groups == 1 ? warp_size : group_threads;
  KJIT_CONSTANT int row_chunks = panel_row_bytes / 16;
  KJIT_CONSTANT int rows_at_once = loaders / row_chunks;
  KJIT_CONSTANT int x_chunks = Config::inputs / (Config::rounded ? 16 : 8);

  using Block = Pipeline<Groups, loaders, CopiedRing>;

  static int x_row(const Picks& picks, const ExpertJob& job, int column) {
    return picks.sources[min(job.rows.begin + column, job.rows.end - 1)];
  }

  template <class Width>
  static void load_tile(const ExpertLayerParams& p, Ring& ring, const ExpertJob& job, Width width,
                        const Matrix& x) {
    constexpr StageContents contents = Weights::contents(Width::known);
    const Weights weights{p, job};
    const Eviction eviction{job.alone};
    const int loader = threadIdx.x % loaders;
    const bool leads = !hopper || warp_index() == 4 * Groups;
    Array<u32, ceil_div(hopper ? Width::known : Weights::most_columns, rows_at_once)> rows;  // in chunks
#pragma unroll
    for (int i = 0; i < rows.size; ++i)
      rows[i] = x_row(p.picks, job, loader / row_chunks + i * rows_at_once) * static_cast<u32>(x.stride / 8);
    const int scaled_row = contents.token_bytes > 0 ? x_row(p.picks, job, loader) : 0;

#pragma unroll 1
    for (int step = 0; step < ceil_div(Config::inputs, contents.inputs); ++step) {
      const Stage stage = ring.claim();
      if (leads) {
        if (!hopper || elected()) {
          if constexpr (hopper) stage.full.arrive_expecting(Groups * contents.weight_bytes);
          weights.load(stage, width, step, eviction);
        }
        __syncwarp();
      }
      const u32 place = stage.address + swizzled(loader / row_chunks, loader % row_chunks);
      const uint4* first =
          static_cast<const uint4*>(x.data) + step * contents.panels * row_chunks + loader % row_chunks;
      asm volatile("" : "+l"(first));  // or each row's address would be kept, in twice the registers
#pragma unroll
      for (int i = 0; i < rows.size * contents.panels; ++i) {
        const int panel = i % contents.panels;
        const int above = i / contents.panels * rows_at_once;
        if (above >= width.columns) break;
        copy_async<16>((place ^ above % 8 * 16) + above * panel_row_bytes +
                           Weights::x_panel_offset(panel, width.columns),
                       first + rows[i / contents.panels] + panel * row_chunks,
                       Config::inputs % contents.inputs == 0 ||
                           (step * contents.panels + panel) * row_chunks + loader % row_chunks < x_chunks);
      }
      if constexpr (Config::rounded) {
        for_each_scale_row<Config, Weights>(p, width, step, [&](int offset, const float* scales) {
          if (loader < width.columns)
            copy_async<4>(stage.address + offset + 4 * loader, scales + scaled_row, true);
        });
      }
      stage.full.arrive_after_copies();
    }
  }
};

}  // namespace kjit::device
