#pragma once

#include <kjit/models/model.hpp>

#include "core/math.hpp"
#include "kernels_src/models/page.h"
#include "kernels_src/models/tokens.h"
#include "model/config.hpp"

namespace kjit::models {

inline constexpr int page_tokens = device::page_tokens;
inline constexpr int max_sequences = 1 << 16;

/// What a Decoder or a Scheduler may ask of its cache beyond the public options.
struct CacheExtras {
  int drafts = 0;                // the most of a sequence in a pass
  int drafting = max_sequences;  // the most sequences of a recurrent model that have them
  const ModelConfig* draft_config =
      nullptr;                   // of a model that has the same pages and slots, in memory of its own
  bool batch_invariant = false;  // of the composed engine's ops
  std::vector<int> taps{};       // the layers after which a pass keeps the hidden state; -1 is the embedding
  int scoring_rows = 0;          // of logits, that a full batch leaves for prompts' log-probabilities
  bool reuses_prefixes = false;
  double host_share = 0;  // of the pages and slots, that host memory has too
};

DType parse_cache_dtype(std::string_view name);

/// A product's tiles take rows in eights.
constexpr int padded_batch(int rows) { return rows < 8 ? ceil_pow2(rows) : round_up(rows, 8); }

/// A cache's options, checked and filled in, and the pages that they come to.
struct CacheLayout {
  CacheLayout(const ModelConfig& config, const CacheOptions& options, const CacheExtras& extras = {});

  /// Layers with the same window number their pages alike, and so share a table.
  struct Group {
    int window;
    int pages;
    bool roomy;  // it has all that its windows can ever hold
    int host_pages = 0;
  };

  int group_of(int window) const;
  bool shares_keys() const { return least_spared_pages > 0; }
  int pages_per_sequence() const { return ceil_div(max_context, page_tokens); }

  /// A sequence has a slot of recurrent state, and each of the first that are `drafting` one for each draft.
  int first_slot(int sequence) const { return sequence + std::min(sequence, drafting) * drafts; }
  int slots() const { return first_slot(sequences); }

  int drawn_id(device::Drawn what, int row) const {
    return device::drawn_id(static_cast<int>(what) * rows + row);
  }

  int sequences;
  int drafts;
  int drafting = 0;
  int rows = 0;  // of logits, in a step
  int max_context;
  int tokens = 0;
  DType dtype;
  int chunk;
  bool batch_invariant;
  std::vector<int> taps;
  bool recurrent = false;
  std::vector<Group> groups;
  int host_slots = 0;          // whose numbers follow the others, as those of a group's host pages do
  int least_spared_pages = 0;  // for which a pass reads shared keys once, or 0 if none does
  int wide_pages = 0;          // of one layer, in bf16, into which a cache in FP8 is widened for prompts

 private:
  void add(const ModelConfig& config, bool reuses_prefixes);
};

}  // namespace kjit::models
