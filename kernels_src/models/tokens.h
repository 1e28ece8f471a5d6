// For both the host compiler and NVRTC.
#pragma once

namespace kjit::device {

/// Stands for the token that a row of the latest logits has drawn, which the host may not know yet. It is its
/// own inverse, and leaves -1 to mean no token.
constexpr int drawn_id(int row) { return -2 - row; }
constexpr bool is_drawn(int id) { return id <= drawn_id(0); }

/// Where a row's tokens lie in a list: its prompt's from `begin`, and then those that it generated.
struct History {
  int row;
  int begin;
  int generated;
  int end;
};

}  // namespace kjit::device
