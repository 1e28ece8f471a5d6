#pragma once

#include "models/model_state.hpp"
#include "serving/task.hpp"

namespace kjit::serving {

/// Draws a token from each row of a step's logits, as that row's task asks. One draw is under way at a time.
class RowDrawer {
 public:
  /// The cache must outlive it.
  static std::unique_ptr<RowDrawer> of(detail::CacheState& cache);

  virtual ~RowDrawer() = default;

  /// Each task has all its tokens, unless it has ended. One whose mask throws gets that error.
  virtual void start(const ConstTensorView& logits, const Tasks& rows) = 0;

  virtual std::span<const int> wait() = 0;

  /// After that, for a row that asked.
  virtual TokenLogProbs log_probs(int row, int count) const = 0;

  /// Before a pass that names rows of the latest draw.
  virtual void supply(models::Pass& /*pass*/) {}

 protected:
  explicit RowDrawer(int vocabulary) : vocabulary_{vocabulary}, mask_((vocabulary + 31) / 32) {}

  /// Says whether it has put one in `mask_`.
  bool ask_for_mask(Task& task);

  const int vocabulary_;
  std::vector<std::uint32_t> mask_;
};

std::unique_ptr<RowDrawer> gpu_drawer(models::ComposedEngine& engine);

}  // namespace kjit::serving
