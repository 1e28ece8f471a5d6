// The block manager: which pages and slots each sequence of a cache has, and how a batch becomes passes. It
// touches no device.
#pragma once

#include <unordered_map>

#include "kv_cache/layout.hpp"
#include "kv_cache/page_pool.hpp"
#include "kv_cache/pass.hpp"

namespace kjit::models {

/// The first page that the token at a position reads.
int first_seen_page(int position, int window);

class BlockManager {
 public:
  BlockManager(const ModelConfig& config, const CacheLayout& layout);

  // As for Cache.
  SequenceId add();
  SequenceId fork(SequenceId id);
  void truncate(SequenceId id, int length);
  void remove(SequenceId id);
  int length(SequenceId id) const { return at(id).length(); }
  int free_tokens() const;

  /// That has its recurrent state now, and the first of its own.
  int slot(SequenceId id) const { return first_slot(id) + at(id).snapshot; }
  int first_slot(SequenceId id) const { return layout_.first_slot(at(id).number); }
  bool has_snapshots(SequenceId id) const { return at(id).number < layout_.drafting; }

  std::span<const int> tokens(SequenceId id) const { return at(id).tokens; }
  const std::vector<PageTable>& tables(SequenceId id) const { return at(id).tables; }
  Reach reach(SequenceId id) const { return at(id).reach; }

  // For what keeps pages and states that no sequence holds.
  PagePool& pages(int group) { return pools_[group]; }
  PagePool& slots() { return slots_; }

  /// A sequence whose tokens are computed already, in these pages. The caller brings its recurrent state.
  SequenceId resume(std::span<const int> tokens, std::vector<PageTable> tables, Reach reach);

  // Some of those pages may be the host's. They must come back before it goes on, into pages that are free.
  int pages_on_host(SequenceId id) const;
  void bring_back(SequenceId id);

  /// For one that has just been resumed: whether the other has its pages and the next.
  bool branches_from(SequenceId id, SequenceId other) const;

  /// It then goes on with so many of the other's tokens, in a copy of that page.
  void copy_tokens(SequenceId id, SequenceId other, int count);

  /// Those copies and the host's, in their order, once a step of so many tokens has all its pages.
  std::vector<PageCopy> take_moves(int step_tokens);

  /// Gives a sequence the reach of this length from the start, which spares computing it twice.
  void expect(SequenceId id, int length) { at(id).expected = length; }

  /// Lengths near which later sequences may go on from this one. Its windows there are kept the longest.
  void set_junctions(SequenceId id, std::array<int, 2> lengths) { at(id).junctions = lengths; }

  /// Throws unless the batch can be fed. Gives its rows of logits.
  int check(std::span<const Feed> batch) const;

  /// Has `run` compute a checked batch. If that throws, the passes before stay fed.
  void feed(std::span<const Feed> batch, const std::function<void(const Pass&)>& run);

  // For tokens that may not all stay, in a cache that has room for them: drafts, or those that are drawn on
  // the device. A piece that is opened also serves the later ones in its page.
  bool can_step(SequenceId id) const;
  int missing_pages(SequenceId id, int more_tokens) const;
  Piece& open_piece(Pass& pass, SequenceId id, int count, int slack = 0) {
    return add_piece(pass, at(id), count, slack);
  }
  void close_piece(SequenceId id, std::span<const int> tokens);

  /// After a piece with snapshots: says which of them is the state of the tokens that are closed.
  void use_snapshot(SequenceId id, int index) { at(id).snapshot = index; }

  /// As `truncate`, by no more than the tokens of that piece.
  void take_back(SequenceId id, int length);

 private:
  struct Sequence {
    int length() const { return static_cast<int>(tokens.size()); }

    int number;  // in the pool of slots
    std::vector<PageTable> tables;
    std::vector<int> tokens{};
    int computed = 0;  // fewer than its tokens only while they are fed, or if that was interrupted
    Reach reach = Reach::near;
    int expected = 0;
    int snapshot = 0;
    std::array<int, 2> junctions{};
  };

  const Sequence& at(SequenceId id) const;
  Sequence& at(SequenceId id) { return const_cast<Sequence&>(std::as_const(*this).at(id)); }

  Reach reach_after(const Sequence& sequence, std::size_t more) const;
  void require_pages(std::span<const Feed> batch, int group) const;
  void run_passes(std::span<const Feed> batch, const std::function<void(const Pass&)>& run);
  Piece& add_piece(Pass& pass, Sequence& sequence, int count, int slack = 0);
  void advance(Sequence& sequence, int count);
  void cut(Sequence& sequence, int computed);

  const ModelConfig& config_;
  const CacheLayout& layout_;
  std::vector<PagePool> pools_;
  PagePool slots_;
  int reserved_;  // if only some have snapshots: those, which no saved state may take
  std::vector<int> free_reserved_;
  std::unordered_map<SequenceId, Sequence> sequences_;
};

}  // namespace kjit::models
