// The sampler: draws a token from each row of a step's logits, and accepts the drafts that equal those. A
// draw depends on the seed, the position and the logits alone, so drafts change no token.
#pragma once

#include "core/parallel.hpp"
#include "engine/runner.hpp"
#include "generate/task.hpp"

namespace kjit::models {

/// What a draw has given, for each row. A task's count of accepted drafts is at its first.
struct Verdicts {
  std::span<const int> tokens;
  std::span<const int> accepted;
};

class BatchSampler {
 public:
  /// It draws from the first `vocabulary` logits. The runner and the layout must outlive it.
  static std::unique_ptr<BatchSampler> of(const Runner& runner, const CacheLayout& layout, int vocabulary,
                                          bool only_drafts = false);

  virtual ~BatchSampler() = default;

  /// Each task has the rows that score its prompt, and if it draws, one for that and one for each draft. They
  /// must last until `wait`. `meanwhile` runs beside any parallel masks, and before any others.
  void start(
      const ConstTensorView& logits, const Tasks& tasks, const std::function<void()>& meanwhile = [] {});

  /// Whether the verdicts on the device are final only after `wait`.
  bool needs_host() const { return !masked_.empty(); }

  Verdicts wait();

  /// After that, for a row that asked.
  virtual TokenLogProbs log_probs(int row, int count) const = 0;

  struct Row {
    const Task* task;
    int position;
    int shift = 0;
  };

  // For a draft model, which draws with no penalty or mask, into Drawn::draft from `first` on. `later` is
  // added to the positions.
  void prepare_drafts(std::span<const Row> rows);
  ConstTensorView draw_drafts(const ConstTensorView& logits, int first, int later);
  std::span<const Task* const> owners() const { return owners_; }

 protected:
  BatchSampler(const Runner& runner, int vocabulary)
      : drawn_{runner.buffers->drawn}, vocabulary_{vocabulary} {}

  /// Takes in new rows, with no mask. `whole` adds their biases, penalties and log-probabilities.
  virtual void prepare(bool whole) = 0;

  /// Gives a row a mask, to be written there before the next `sample`.
  virtual std::span<std::uint32_t> add_mask(int row) = 0;
  virtual void sample(const ConstTensorView& logits, const TensorView& tokens, int later) = 0;
  virtual void verify() = 0;

  /// Waits for what `device::verify` reports.
  virtual std::span<const int> report() = 0;

  int pitch() const { return static_cast<int>(drawn_.shape[1]); }
  int* drawn() const { return static_cast<int*>(drawn_.data); }

  /// How many of the likeliest tokens a row is to give, if it asks for log-probabilities.
  std::optional<int> likeliest_of(int row) const {
    return rows_[row].forced >= 0 ? owners_[row]->prompt_log_probs : owners_[row]->log_probs;
  }

  /// The tokens before a task's generated ones.
  static std::span<const int> prompt_of(const Task& task) {
    return std::span{task.tokens}.first(task.tokens.size() -
                                        std::min(task.generated.size(), task.tokens.size()));
  }

  const TensorView drawn_;
  const int vocabulary_;
  std::vector<device::SampledRow> rows_;
  std::vector<const Task*> owners_;
  std::vector<device::Bias> biases_;  // in the order of their rows

 private:
  /// A mask cannot be taken back. So a draft's row gets one only once that draft is accepted, and is then
  /// drawn again.
  struct Masked {
    Task* task;
    int row;
    std::optional<int> latest;  // the token before the next row
    int known = 0;              // rows that have theirs
  };

  device::SampledRow& add(const Row& row);
  void add_draws(Task& task);
  void mask_next_rows(const std::function<void()>& meanwhile);
  void draw();
  TensorView place_of(device::Drawn what, int first, std::int64_t count) const;

  ConstTensorView logits_;
  std::vector<Masked> masked_;
  ThreadPool mask_threads_;
};

std::unique_ptr<BatchSampler> gpu_sampler(const Runner& runner, const CacheLayout& layout, int vocabulary,
                                          bool only_drafts);
std::unique_ptr<BatchSampler> reference_sampler(const Runner& runner, int vocabulary);

}  // namespace kjit::models
