// The sampler: draws a token from each row of a step's logits, and accepts the drafts that equal those. A
// draw depends on the seed, the position and the logits alone, so drafts change no token.
#pragma once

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

  /// Each task has a row, and one for each of its drafts. They must last until `wait`.
  void start(const ConstTensorView& logits, const Tasks& tasks);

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

  /// Takes in new rows, with no mask. `whole` adds their penalties and log-probabilities.
  virtual void prepare(bool whole) = 0;
  virtual void set_mask(int row, std::span<const std::uint32_t> allowed) = 0;
  virtual void sample(const ConstTensorView& logits, const TensorView& tokens, int later) = 0;
  virtual void verify() = 0;

  /// Waits for what `device::verify` reports.
  virtual std::span<const int> report() = 0;

  int pitch() const { return static_cast<int>(drawn_.shape[1]); }
  int* drawn() const { return static_cast<int*>(drawn_.data); }

  /// The tokens before a task's generated ones.
  static std::span<const int> prompt_of(const Task& task) {
    return std::span{task.tokens}.first(task.tokens.size() -
                                        std::min(task.generated.size(), task.tokens.size()));
  }

  const TensorView drawn_;
  const int vocabulary_;
  std::vector<device::SampledRow> rows_;
  std::vector<const Task*> owners_;

 private:
  /// A mask cannot be taken back. So a draft's row gets one only once that draft is accepted, and is then
  /// drawn again.
  struct Masked {
    Task* task;
    int row;
    int known = 1;  // rows that have theirs
  };

  device::SampledRow& add(const Row& row);
  void draw();
  TensorView place_of(device::Drawn what, int first, std::int64_t count) const;

  ConstTensorView logits_;
  std::vector<Masked> masked_;
};

std::unique_ptr<BatchSampler> gpu_sampler(const Runner& runner, const CacheLayout& layout, int vocabulary,
                                          bool only_drafts);
std::unique_ptr<BatchSampler> reference_sampler(const Runner& runner, int vocabulary);

}  // namespace kjit::models
