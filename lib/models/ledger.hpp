// Which pages and slot each sequence of a cache has, and how a batch becomes passes. It touches no device.
#pragma once

#include <unordered_map>

#include "models/cache_layout.hpp"
#include "models/page_pool.hpp"
#include "models/pass.hpp"

namespace kjit::models {

/// The first page that the token at a position reads.
int first_seen_page(int position, int window);

class Ledger {
 public:
  Ledger(const ModelConfig& config, const CacheLayout& layout);

  // As for Cache.
  SequenceId add();
  SequenceId fork(SequenceId id);
  void truncate(SequenceId id, int length);
  void remove(SequenceId id);
  int length(SequenceId id) const { return at(id).length(); }
  int free_tokens() const;

  int slot(SequenceId id) const { return at(id).slot; }
  std::span<const int> tokens(SequenceId id) const { return at(id).tokens; }
  const std::vector<PageTable>& tables(SequenceId id) const { return at(id).tables; }
  Reach reach(SequenceId id) const { return at(id).reach; }

  // For what keeps pages and states that no sequence holds.
  PagePool& pages(int group) { return pools_[group]; }
  PagePool& slots() { return slots_; }

  /// A sequence whose tokens are computed already, in these pages. The caller brings its recurrent state.
  SequenceId resume(std::span<const int> tokens, std::vector<PageTable> tables, Reach reach);

  /// Gives a sequence the reach of this length from the start, which spares computing it twice.
  void expect(SequenceId id, int length) { at(id).expected = length; }

  /// Throws unless the batch can be fed. Gives its rows of logits.
  int check(std::span<const Feed> batch) const;

  /// Has `run` compute a checked batch. If that throws, the passes before stay fed.
  void feed(std::span<const Feed> batch, const std::function<void(const Pass&)>& run);

  // For tokens that may not all stay, in a cache that has room for them: drafts, or those that are drawn on
  // the device. A piece that is opened also serves the later ones in its page.
  bool can_step(SequenceId id, int count = 1) const;
  Piece& open_piece(Pass& pass, SequenceId id, int count) { return add_piece(pass, at(id), count); }
  void close_piece(SequenceId id, std::span<const int> tokens);

  /// As `truncate` by less than a page, for a caller that has kept the recurrent state.
  void take_back(SequenceId id, int length);

 private:
  struct Sequence {
    int length() const { return static_cast<int>(tokens.size()); }

    int slot;
    std::vector<PageTable> tables;
    std::vector<int> tokens{};
    int computed = 0;  // fewer than its tokens only while they are fed, or if that was interrupted
    Reach reach = Reach::near;
    int expected = 0;
  };

  const Sequence& at(SequenceId id) const;
  Sequence& at(SequenceId id) { return const_cast<Sequence&>(std::as_const(*this).at(id)); }

  Reach reach_after(const Sequence& sequence, std::size_t more) const;
  void require_pages(std::span<const Feed> batch, int group) const;
  void run_passes(std::span<const Feed> batch, const std::function<void(const Pass&)>& run);
  Piece& add_piece(Pass& pass, Sequence& sequence, int count);
  void advance(Sequence& sequence, int count);
  void cut(Sequence& sequence, int computed);

  const ModelConfig& config_;
  const CacheLayout& layout_;
  std::vector<PagePool> pools_;
  PagePool slots_;
  std::unordered_map<SequenceId, Sequence> sequences_;
};

}  // namespace kjit::models
