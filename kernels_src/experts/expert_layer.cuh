// A linear layer whose tiles are listed on the device. Each has its own weights and its own width.
#pragma once

#include "expert_rows.cuh"

namespace kjit::device {

/// One of a kernel's widths, and its place among them.
struct ListedWidth {
  /// The narrowest that holds so many rows.
  template <int... Columns>
  ListedWidth(Widths<Columns...> /*choices*/, int rows) {
    const int least = hopper ? rows : max(rows, 16);
    index = ((Columns < least ? 1 : 0) + ...);
    ((columns = columns < least ? Columns : columns), ...);
  }

  int columns = 0;
  int index;
};

template <class Config, int Groups, class Choices, int MaxWidth, template <class, int, class> class AnyRows>
class ExpertLayer {
  using Weights = ExpertWeights<Config, Groups, MaxWidth>;
  using Writer = FeatureWriter<Config>;
  using Rows = AnyRows<Config, Groups, Weights>;

 public:
  using Block = typename Rows::Block;

  explicit ExpertLayer(const ExpertLayerParams& params) : p_{params}, pipeline_{params.schedule} {}

  void run() {
    pipeline_.run([&] { load(); }, [&] { multiply(); });
  }

 private:
  /// The first layer has waited for the picks, so the second may read them at once.
  ExpertJobs list_jobs() const {
    if (Config::is_first) wait_for_previous_kernel();
    return {p_.picks, p_.schedule.down};
  }

  void load() {
    if (!Config::packed) prefetch_tensor_map(p_.plain.tensor_map);
    ExpertJobs jobs = list_jobs();
    if constexpr (!Config::is_first) {
      jobs.with_first([&](const ExpertJob& job) {
        prefetch_tensor_map(p_.x[ListedWidth{Choices{}, job.rows.size()}.index].tensor_map);
        Weights{p_, job}.prefetch(p_.early_inputs);
      });
      wait_for_previous_kernel();
    }
    jobs.for_each([&](const ExpertJob& job) {
      const ListedWidth listed{Choices{}, job.rows.size()};
      with_width(Choices{}, listed.columns, [&](auto width) {
        Rows::load_tile(p_, pipeline_.ring(), job, width, p_.x[Config::is_first ? 0 : listed.index]);
      });
    });
    allow_next_kernel();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  void multiply() {
    ExpertJobs jobs = list_jobs();
    wait_for_previous_kernel();
    jobs.for_each([&](const ExpertJob& own) {
      const ExpertJob job = own.as_uniform();
      const int group = pipeline_.group();
      const Writer writer{p_.output, (job.down * Groups + group) * Writer::features, job.rows, job.expert};
      const auto x_row = [&](int column) { return Rows::x_row(p_.picks, job, column); };
      const auto scales =
          Weights{p_, job}.late_scales(group, [&](int column) { return p_.x_scales[x_row(column)]; });
      typename Weights::TileSums sums{};
      Weights::settle(sums);
      with_width(Choices{}, ListedWidth{Choices{}, job.rows.size()}.columns, [&](auto width) {
        int steps = ceil_div(Config::inputs, Weights::contents(width.known).inputs);
        if (Config::rounded) steps = uniform(steps);  // ptxas serialises FP8's products if it knows the count
        Weights::multiply(sums, pipeline_.ring(), steps, group, width);
      });
      Weights::settle(sums);
      pipeline_.template drain<Config::has_snippet>(
          sums, {0, ceil_div(job.rows.size(), fragment_columns)},
          [&](const Pass& pass) { writer.write(pass, scales, x_row); });
    });
  }

  const ExpertLayerParams& p_;
  Block pipeline_;
};

}  // namespace kjit::device
