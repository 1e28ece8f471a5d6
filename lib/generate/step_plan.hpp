#pragma once

#include "generate/task.hpp"
#include "kv_cache/pass.hpp"

namespace kjit::models {

/// One step of the loop, from when it is planned until it is queued.
struct StepPlan {
  /// A task's part in it.
  struct Part {
    int drafts() const { return std::max(static_cast<int>(ids.size()) - 1, 0); }

    std::shared_ptr<Task> task;
    int count;  // of tokens that stay in any case
    bool draws;
    std::vector<int> ids{};  // of a lone such token, and then of the drafts after it
    int row = 0;
    bool shifted = false;  // it follows drafts that were still being checked
  };

  std::vector<Pass> passes;
  std::vector<Part> parts;  // in the order of the passes' pieces
  int rows = 0;             // of logits
};

}  // namespace kjit::models
