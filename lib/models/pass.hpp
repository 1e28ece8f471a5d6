// One trip through a model's steps, as the ledger hands it to an engine.
#pragma once

#include <optional>
#include <vector>

#include "kernels_src/models/tokens.h"
#include "models/steps.hpp"

namespace kjit::models {

/// A sequence's pages in one group, from its first token on. Those that its window has left are stale.
struct PageTable {
  std::vector<int> pages;
  int first_held = 0;
};

/// Some tokens of one sequence.
struct Piece {
  int end() const { return position + count; }
  int id(int index) const { return tokens != nullptr ? tokens[index] : device::drawn_id(drawn_row); }

  /// Where the recurrent state after one of them is to be kept, if anywhere.
  std::optional<int> slot_after(int index) const {
    if (index == count - 1) return slot;
    return first_spare_slot ? std::optional{*first_spare_slot + index} : std::nullopt;
  }

  int slot;
  const std::vector<PageTable>& tables;
  int position;
  int count;
  const int* tokens = nullptr;            // null for one that was drawn on the device,
  int drawn_row = 0;                      // from this row
  int wanted = 1;                         // so many of the last get logits,
  int first_row = 0;                      // from this row of the batch's on
  std::optional<int> first_spare_slot{};  // for tokens that may be taken back
};

struct PageCopy {
  int group;
  int from;
  int to;
};

struct Pass {
  std::vector<Piece> pieces;
  std::vector<PageCopy> copies;  // of shared pages that are about to be written
  Reach reach = Reach::near;
  int tokens = 0;
  bool first = true;  // of its batch's passes
  bool last = true;
};

}  // namespace kjit::models
