// One trip through a model's steps, as the block manager hands it to an engine.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "kernels_src/models/tokens.h"
#include "model/steps.hpp"

namespace kjit::models {

/// A sequence's pages in one group, from its first token on. Those that its window has left are stale.
struct PageTable {
  std::vector<int> pages;
  int first_held = 0;
};

/// Some tokens of one sequence. Its tokens, `slot` and `shift` may be `drawn_id`s, so a pass can be queued
/// before the host knows how many drafts the one before has kept.
struct Piece {
  /// At the farthest.
  int end() const { return position + slack + count; }

  /// Where the recurrent state after one of them is to be kept, if anywhere.
  std::optional<int> slot_after(int index) const {
    if (first_snapshot) return *first_snapshot + index;
    return index == count - 1 ? std::optional{slot} : std::nullopt;
  }

  int slot;
  std::span<const PageTable> tables;
  int position;
  int count;
  const int* tokens = nullptr;
  int wanted = 1;                       // so many of the last get logits,
  int first_row = 0;                    // from this row of the batch's on
  std::optional<int> first_snapshot{};  // of a slot for each, so that any may be taken back
  int shift = 0;                        // to add to the position,
  int slack = 0;                        // which is at most this
};

struct SlotCopy {
  int from;
  int to;
};

struct PageCopy {
  int group;
  int from;
  int to;
  bool ahead = false;  // to the host, of a page that this step leaves alone, so it need not wait
};

/// Neighbouring pieces whose first pages without a window are the same, so that those can be read once.
struct SharedKeys {
  int spared_pages() const { return (count - 1) * pages; }

  int first;
  int count;
  int pages;
};

struct Pass {
  /// So many of the first pieces have one token.
  int singles() const {
    return static_cast<int>(std::ranges::find_if(pieces, [](const Piece& piece) { return piece.count > 1; }) -
                            pieces.begin());
  }

  /// Whether each piece is one token, or that and its drafts.
  bool decodes() const {
    return std::ranges::all_of(pieces,
                               [](const Piece& piece) { return piece.count == 1 || piece.first_snapshot; });
  }

  bool has_drawn_ids() const {
    return std::ranges::any_of(pieces, [](const Piece& piece) {
      return std::any_of(piece.tokens, piece.tokens + std::min<int>(piece.count, device::max_drawn_tokens),
                         device::is_drawn);
    });
  }

  std::vector<Piece> pieces;
  std::vector<PageCopy> copies;  // of shared pages that are about to be written
  Reach reach = Reach::near;
  int tokens = 0;
  bool first = true;  // of its batch's passes
  bool last = true;
  std::vector<SlotCopy> slot_copies{};  // that come first, in this order
  std::vector<SharedKeys> shared{};     // in the order of the pieces; an engine may pass them over
  bool greedy = false;                  // of its logits, only the argmax is wanted
};

}  // namespace kjit::models
