// A linear layer whose tiles are listed on the device. Each has its own weights and width, and its loaders
// gather its rows of x, which the copy engine cannot.
#pragma once

#include "expert_weights.cuh"

namespace kjit::device {

/// The narrowest of the listed widths that holds so many rows.
template <int... Columns>
int width_for(Widths<Columns...> /*choices*/, int rows) {
  if (!hopper) return round_up(rows, 16);
  int width = 0;
  ((width = width < rows ? Columns : width), ...);
  return width;
}

/// The layer with the gate reads the tokens, and the other reads its results.
template <class Config, int Groups, class Choices, int MaxWidth>
class ExpertLayer {
  using Weights = ExpertWeights<Config, Groups, MaxWidth>;
  using Writer = FeatureWriter<Config>;

  KJIT_CONSTANT int loaders = hopper && Groups == 1 ? warp_size : group_threads;
  KJIT_CONSTANT int row_chunks = panel_row_bytes / 16;
  KJIT_CONSTANT int rows_at_once = loaders / row_chunks;

 public:
  using Block = Pipeline<Groups, loaders, CopiedRing>;

  explicit ExpertLayer(const ExpertLayerParams& params) : p_{params}, pipeline_{params.schedule} {}

  void run() {
    pipeline_.run([&] { load(); }, [&] { multiply(); });
  }

 private:
  static int loader() { return threadIdx.x % loaders; }
  static bool loads_weights() { return !hopper || (warp_index() == 4 * Groups && elected()); }

  int steps_for(int width) const {
    return ceil_div(p_.x_width, Weights::contents(width).panels * panel_row_bytes);
  }

  /// Past the job's last row, that one stands in.
  int x_row(const ExpertJob& job, int column) const {
    const int row = min(job.rows.begin + column, job.rows.end - 1);
    return Config::gated ? source_of(p_.picks, row) : row;
  }

  /// In assembly, or each row's address would be kept, in twice the registers.
  const u8* in_row(const u8* in_first, int row) const {
    asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(in_first) : "r"(row), "r"(p_.x_pitch));
    return in_first;
  }

  /// The first layer has waited for the picks, so the second may read them at once.
  ExpertJobs list_jobs() const {
    if (Config::gated) wait_for_previous_kernel();
    return {p_.picks, p_.schedule.down};
  }

  void load() {
    if (!Config::packed && loads_weights()) prefetch_tensor_map(p_.plain.tensor_map);
    ExpertJobs jobs = list_jobs();
    if constexpr (!Config::gated) {
      jobs.with_first([&](const ExpertJob& job) {
        if (loads_weights()) Weights{p_, job}.prefetch(p_.early_inputs);
      });
      wait_for_previous_kernel();
    }
    jobs.for_each([&](const ExpertJob& job) { load_tile(job); });
    allow_next_kernel();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  /// Columns past the job's rows may keep what they held, since their sums are not stored.
  void load_tile(const ExpertJob& job) {
    const int width = min(width_for(Choices{}, job.rows.size()), MaxWidth);
    const StageContents contents = Weights::contents(width);
    const Weights weights{p_, job};
    const Eviction eviction{job.alone};
    const int first_column = loader() / row_chunks;
    Array<int, MaxWidth / rows_at_once> rows;
#pragma unroll
    for (int i = 0; i < rows.size; ++i) rows[i] = x_row(job, first_column + i * rows_at_once);
    const int scaled_row = contents.token_bytes > 0 ? x_row(job, loader()) : 0;

#pragma unroll 1
    for (int step = 0; step < steps_for(width); ++step) {
      const Stage stage = pipeline_.ring().claim();
      if (loads_weights()) {
        if constexpr (hopper) stage.full.arrive_expecting(Groups * contents.weight_bytes);
        weights.load(stage, width, step, eviction);
      }
      __syncwarp();
#pragma unroll 1
      for (int panel = 0; panel < contents.panels; ++panel) {
        const int byte = (step * contents.panels + panel) * panel_row_bytes + loader() % row_chunks * 16;
        const u32 start = stage.address + Weights::x_panel_offset(panel, width);
#pragma unroll
        for (int i = 0; i < rows.size; ++i) {
          if (i * rows_at_once >= job.rows.size()) break;
          copy_async<16>(start + swizzled(first_column + i * rows_at_once, loader() % row_chunks),
                         in_row(p_.x + byte, rows[i]), byte < p_.x_width);
        }
      }
      if constexpr (Config::rounded) copy_x_scales(stage, width, step, scaled_row);
      stage.full.arrive_after_copies();
    }
  }

  void copy_x_scales(const Stage& stage, int width, int step, int row) const {
    const int groups = Weights::contents(width).token_bytes / 4;
#pragma unroll 1
    for (int i = 0; i < groups && loader() < width; ++i) {
      const int group = min(step * groups + i, (p_.x_width - 1) / fp8_group);
      copy_async<4>(stage.address + Weights::x_scales_offset(width) + 4 * (i * width + loader()),
                    p_.x_scales + group * p_.x_scales_stride + row, true);
    }
  }

  void multiply() {
    ExpertJobs jobs = list_jobs();
    wait_for_previous_kernel();
    jobs.for_each([&](const ExpertJob& job) {
      const int group = pipeline_.group();
      const Writer writer{p_.output, (job.down * Groups + group) * Writer::features, job.rows};
      const auto scales =
          Weights{p_, job}.late_scales(group, [&](int column) { return p_.x_scales[x_row(job, column)]; });
      typename Weights::TileSums sums{};
      Weights::settle(sums);
      with_width(Choices{}, width_for(Choices{}, job.rows.size()), [&](auto width) {
        Weights::multiply(sums, pipeline_.ring(), steps_for(width.columns), group, width);
      });
      Weights::settle(sums);
      pipeline_.drain(sums, {0, ceil_div(job.rows.size(), fragment_columns)},
                      [&](const Pass& pass) { writer.write(pass, scales); });
    });
  }

  const ExpertLayerParams& p_;
  Block pipeline_;
};

}  // namespace kjit::device
