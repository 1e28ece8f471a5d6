// What passes between one draw and the next pass, for both the host compiler and NVRTC.
#pragma once

namespace kjit::device {

/// What a draw leaves on the device: an array of each, with an entry for each row of logits. A sequence's
/// verdict is at its first row.
enum class Drawn : int {
  token,
  next_token,  // after the accepted drafts
  accepted,
  slot,   // that has the recurrent state after them
  draft,  // of a draft model, in an order of its own
  count
};

/// Stands for an entry of those arrays, which the host may not know yet. It is its own inverse, and leaves -1
/// to mean no token.
constexpr int drawn_id(int index) { return -2 - index; }
constexpr bool is_drawn(int id) { return id <= drawn_id(0); }
constexpr int resolved(int id, const int* drawn) { return is_drawn(id) ? drawn[drawn_id(id)] : id; }

/// Only so many of a sequence's first tokens in a pass may be drawn ones.
enum : int { max_drawn_tokens = 16 };

/// How one row of logits is drawn from. The `sample` op reads each member as a tensor of its own.
struct SampledRow {
  long long seed;
  int position;
  int top_k;
  float temperature;
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int shift = 0;    // to add to the position
  int earlier = 0;  // rows of the same sequence
  int draft = -1;   // the token of that sequence's next row, if it has one
  int slot = 0;     // with the recurrent state after this row's token
  int forced = -1;  // the prompt's next token, if the row only scores that
};

/// What is added to one logit for the length of a draw.
struct Bias {
  int row;
  int token;
  float value;
  float before = 0;
};

/// Accepts a sequence's drafts for as long as each is what was drawn in its place. `report` gets the tokens,
/// and after `pitch` the counts, for the host.
constexpr void verify(const SampledRow* rows, int first, int* drawn, int pitch, int* report) {
  int last = first;
  while ((report[last] = drawn[last]) >= 0 && drawn[last] == resolved(rows[last].draft, drawn)) ++last;
  drawn[static_cast<int>(Drawn::next_token) * pitch + first] = drawn[last];
  drawn[static_cast<int>(Drawn::accepted) * pitch + first] = report[pitch + first] = last - first;
  drawn[static_cast<int>(Drawn::slot) * pitch + first] = rows[last].slot;
}

/// Where a row's tokens lie in a list: its prompt's from `begin`, and then those that it generated.
struct History {
  int row;
  int begin;
  int generated;
  int end;
};

/// A pass as the composed engine's ops read it.
struct PassInputs {
  int sequences;
  int pages;  // in a row of a page table
  int groups;
  int group_pitch;
  const int* offsets;
  const int* shifts;
  int* tokens;
  int* positions;
  int* lengths;
  int* slots;
  int* places;  // the first group's, as is the table
  const int* table;
  int* own_lengths;  // without the keys that are shared, or null
};

enum class RowSource : int {
  zeros,
  table,     // the token's row
  tap,       // a hidden state of the model that this one reads
  previous,  // what the token before has kept, or zeros for the first
};

enum : int { gather_threads = 256, most_gathered_parts = 8 };

/// Rows and weights are bf16.
struct GatheredPart {
  const void* rows;
  const void* norm;  // or null
  RowSource from;
  int width;
  int table_rows;
  float epsilon;
  bool one_plus;
};

struct GatherParams {
  GatheredPart parts[most_gathered_parts];
  PassInputs pass;
  void* y;
  int pitch;
  bool to_pages;  // y has a row for each place in the cache, and not for each token
};

/// From a drafter's head to the target's tokens.
struct DraftLogits {
  constexpr float at(int draft, int token) const {
    const int column = columns != nullptr ? columns[token] : token;
    if (column < 0) return lowest;
    const long long row = first_rows != nullptr ? first_rows[draft] + later : draft;
    return scale * logits[row * pitch + column] + (added != nullptr ? added[draft * pitch + column] : 0);
  }

  const float* logits;
  const float* added;  // this and the next two may be null
  const int* columns;
  const int* first_rows;
  int later;
  long long pitch;
  float scale;
  float lowest;
};

}  // namespace kjit::device
