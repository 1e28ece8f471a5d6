#pragma once

namespace kjit::device {

enum : int { score_threads = 1024 };

/// How a row of logits fares against the token that came next, and against another model's row.
struct RowScore {
  float log_prob;
  float divergence;  // KL, of this row from the other
  int same_top;
};

}  // namespace kjit::device
