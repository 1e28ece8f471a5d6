#include "kv_cache/block_manager.hpp"

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::models {
namespace {

std::int64_t number_of(SequenceId id) { return static_cast<std::int64_t>(id); }

std::span<const int> held(const PageTable& table) { return std::span{table.pages}.subspan(table.first_held); }

}  // namespace

int first_seen_page(int position, int window) {
  return window == 0 ? 0 : std::max(position - window + 1, 0) / page_tokens;
}

BlockManager::BlockManager(const ModelConfig& config, const CacheLayout& layout)
    : config_{config},
      layout_{layout},
      slots_{layout.sequences, layout.host_slots},
      reserved_{layout.drafting < layout.sequences ? layout.drafting : 0} {
  while (std::ssize(free_reserved_) < reserved_) free_reserved_.push_back(slots_.take());
  for (const CacheLayout::Group& group : layout.groups) pools_.emplace_back(group.pages, group.host_pages);
}

const BlockManager::Sequence& BlockManager::at(SequenceId id) const {
  const auto found = sequences_.find(id);
  if (found == sequences_.end())
    fail("sequence {} is stale: it has been removed, or it is of another cache", number_of(id));
  return found->second;
}

SequenceId BlockManager::add() {
  static std::atomic<std::int64_t> latest = 0;
  if (slots_.free_count() == 0 && free_reserved_.empty())
    fail("the cache is full: it has all of its {} sequences", layout_.sequences);
  const SequenceId id{++latest};
  sequences_.emplace(id, Sequence{free_reserved_.empty() ? slots_.take() : free_reserved_.back(),
                                  std::vector<PageTable>(pools_.size())});
  if (!free_reserved_.empty()) free_reserved_.pop_back();
  return id;
}

SequenceId BlockManager::resume(std::span<const int> tokens, std::vector<PageTable> tables, Reach reach) {
  const SequenceId id = add();
  for (std::size_t group = 0; group < pools_.size(); ++group) {
    for (const int page : held(tables[group])) pools_[group].share(page);
  }
  at(id) = {at(id).number,
            std::move(tables),
            {tokens.begin(), tokens.end()},
            static_cast<int>(tokens.size()),
            reach};
  return id;
}

int BlockManager::pages_on_host(SequenceId id) const {
  std::int64_t most = 0;
  for (std::size_t group = 0; group < pools_.size(); ++group) {
    const auto is_on_host = [&](int page) { return pools_[group].is_on_host(page); };
    if (!layout_.groups[group].roomy)
      most = std::max(most, std::ranges::count_if(held(at(id).tables[group]), is_on_host));
  }
  return static_cast<int>(most);
}

/// The host's pages are let go last, or each copy would have to wait for one the other way.
void BlockManager::bring_back(SequenceId id) {
  for (std::size_t group = 0; group < pools_.size(); ++group) {
    PageTable& table = at(id).tables[group];
    std::vector<int> left;
    for (int& page : std::span{table.pages}.subspan(table.first_held)) {
      if (pools_[group].is_on_host(page)) page = pools_[group].bring_back(left.emplace_back(page));
    }
    for (const int page : left) pools_[group].release(page, true);
  }
}

bool BlockManager::branches_from(SequenceId id, SequenceId other) const {
  const int last = length(id) / page_tokens - 1;
  bool is_shared = false;
  for (std::size_t group = 0; group < pools_.size(); ++group) {
    const PageTable& own = at(id).tables[group];
    const PageTable& theirs = at(other).tables[group];
    if (theirs.first_held > last + 1 || std::ssize(theirs.pages) <= last + 1) return false;
    is_shared |= std::max(own.first_held, theirs.first_held) <= last && own.pages[last] == theirs.pages[last];
  }
  return is_shared;
}

void BlockManager::copy_tokens(SequenceId id, SequenceId other, int count) {
  for (std::size_t group = 0; group < pools_.size(); ++group) {
    std::vector<int>& pages = at(id).tables[group].pages;
    pages.push_back(pools_[group].duplicate(at(other).tables[group].pages[pages.size()]));
  }
  close_piece(id, tokens(other).subspan(length(id), count));
}

std::vector<PageCopy> BlockManager::take_moves(int step_tokens) {
  std::vector<PageCopy> moves;
  for (int group = 0; group < std::ssize(pools_); ++group) {
    // A little faster than steps fill pages, so that room for the longest context builds up.
    pools_[group].write_ahead(layout_.pages_per_sequence(), 4 + step_tokens / page_tokens,
                              layout_.groups[group].window == 0);
    for (const auto& [from, to, ahead] : pools_[group].take_moves())
      moves.push_back({group, from, to, ahead});
  }
  return moves;
}

SequenceId BlockManager::fork(SequenceId id) {
  const Sequence& original = at(id);
  const SequenceId forked = resume(original.tokens, original.tables, original.reach);
  at(forked).computed = original.computed;
  at(forked).expected = original.expected;
  return forked;
}

void BlockManager::truncate(SequenceId id, int length) {
  Sequence& sequence = at(id);
  ops::require_range("length", length, 0, sequence.length(), "the sequence's");
  if (0 < length && length < sequence.computed) {
    const std::string refusal = fmt::format("sequence {} cannot be cut back from {} tokens to {}",
                                            number_of(id), sequence.length(), length);
    if (layout_.recurrent) fail("{}: a recurrent state can only be emptied, so fork it beforehand", refusal);
    for (std::size_t group = 0; group < pools_.size(); ++group) {
      const int window = layout_.groups[group].window;
      if (const int first = sequence.tables[group].first_held; first_seen_page(length, window) < first)
        fail("{}: its window of {} allows no fewer than {}", refusal, window,
             first * page_tokens + window - 1);
    }
  }
  take_back(id, length);
}

void BlockManager::take_back(SequenceId id, int length) {
  Sequence& sequence = at(id);
  sequence.snapshot = std::max(sequence.snapshot - (sequence.length() - length), 0);
  sequence.tokens.resize(length);
  cut(sequence, std::min(length, sequence.computed));
}

void BlockManager::remove(SequenceId id) {
  cut(at(id), 0);
  const int number = at(id).number;
  number < reserved_ ? free_reserved_.push_back(number) : slots_.release(number);
  sequences_.erase(id);
}

int BlockManager::free_tokens() const {
  int tokens = layout_.tokens;
  for (std::size_t group = 0; group < pools_.size(); ++group) {
    if (!layout_.groups[group].roomy) tokens = std::min(tokens, pools_[group].free_count() * page_tokens);
  }
  return tokens;
}

Reach BlockManager::reach_after(const Sequence& sequence, std::size_t more) const {
  return config_.reach_of(std::max<std::int64_t>(sequence.length() + more, sequence.expected));
}

int BlockManager::check(std::span<const Feed> batch) const {
  std::unordered_set<SequenceId> seen;
  std::int64_t rows = 0;
  for (const Feed& feed : batch) {
    const int length = at(feed.sequence).length();
    try {
      if (!seen.insert(feed.sequence).second) fail("it is in the batch twice");
      config_.require_tokens(feed.tokens);
      if (std::ssize(feed.tokens) > layout_.max_context - length)
        fail("the context is full: it holds {} tokens and has no room for {} more, since max_context is {}",
             length, feed.tokens.size(), layout_.max_context);
      ops::require_range("logits", feed.logits, 0, static_cast<int>(feed.tokens.size()),
                         "its count of tokens");
    } catch (const InvalidArgument& error) {
      fail("sequence {}: {}", number_of(feed.sequence), error.what());
    }
    rows += feed.logits;
  }
  if (rows > ops::max_tokens) fail("a batch may ask for {} rows of logits, got {}", ops::max_tokens, rows);
  for (int group = 0; group < std::ssize(pools_); ++group) {
    if (!layout_.groups[group].roomy) require_pages(batch, group);
  }
  return static_cast<int>(rows);
}

void BlockManager::require_pages(std::span<const Feed> batch, int group) const {
  const PagePool& pool = pools_[group];
  std::unordered_map<int, int> left;  // how many of a page's holders have let go of it
  std::int64_t needed = 0;
  const auto restarts = [&](const Feed& feed) {
    return reach_after(at(feed.sequence), feed.tokens.size()) != at(feed.sequence).reach;
  };
  for (const Feed& feed : batch) {
    if (!restarts(feed)) continue;
    for (const int page : held(at(feed.sequence).tables[group]))
      needed -= ++left[page] == pool.holders(page) ? 1 : 0;
  }
  for (const Feed& feed : batch) {
    const Sequence& sequence = at(feed.sequence);
    needed += ceil_div(sequence.length() + std::ssize(feed.tokens), page_tokens);
    if (restarts(feed)) continue;
    const std::vector<int>& pages = sequence.tables[group].pages;
    needed -= std::ssize(pages);
    for (std::size_t i = sequence.computed / page_tokens; i < pages.size(); ++i)
      needed += pool.holders(pages[i]) > 1 && ++left[pages[i]] < pool.holders(pages[i]) ? 1 : 0;
  }
  if (needed > pool.free_count()) {
    fail("the cache is full: the batch needs {} more pages of {} tokens, and {} of {} are free", needed,
         page_tokens, pool.free_count(), layout_.groups[group].pages);
  }
}

void BlockManager::feed(std::span<const Feed> batch, const std::function<void(const Pass&)>& run) {
  for (const Feed& feed : batch) {
    Sequence& sequence = at(feed.sequence);
    // Every key was turned for the old reach, so all are computed again.
    if (const Reach reach = reach_after(sequence, feed.tokens.size());
        std::exchange(sequence.reach, reach) != reach)
      cut(sequence, 0);
    sequence.tokens.insert(sequence.tokens.end(), feed.tokens.begin(), feed.tokens.end());
  }
  try {
    run_passes(batch, run);
  } catch (...) {
    for (const Feed& feed : batch) {
      Sequence& sequence = at(feed.sequence);
      sequence.tokens.resize(
          std::max<std::size_t>(sequence.computed, sequence.tokens.size() - feed.tokens.size()));
      cut(sequence, sequence.computed);
    }
    throw;
  }
}

void BlockManager::run_passes(std::span<const Feed> batch, const std::function<void(const Pass&)>& run) {
  Pass pass;
  std::vector<Sequence*> members;
  const auto flush = [&](bool last) {
    if (members.empty()) return;
    pass.last = last;
    run(pass);
    for (std::size_t i = 0; i < members.size(); ++i) advance(*members[i], pass.pieces[i].count);
    pass = {.first = false};
    members.clear();
  };
  for (const Reach reach : {Reach::near, Reach::far}) {
    int rows = 0;
    for (const Feed& feed : batch) {
      Sequence& sequence = at(feed.sequence);
      rows += feed.logits;
      for (int left = sequence.reach == reach ? sequence.length() - sequence.computed : 0; left > 0;) {
        if (pass.tokens == layout_.chunk || pass.reach != reach) flush(false);
        Piece& piece = add_piece(pass, sequence, std::min(left, layout_.chunk - pass.tokens));
        members.push_back(&sequence);
        piece.tokens = &sequence.tokens[piece.position];
        piece.first_row = rows - std::min(feed.logits, left);
        left -= piece.count;
        piece.wanted = std::clamp(feed.logits - left, 0, piece.count);
      }
    }
  }
  flush(true);
}

Piece& BlockManager::add_piece(Pass& pass, Sequence& sequence, int count, int slack) {
  for (int group = 0; group < std::ssize(pools_); ++group) {
    PagePool& pool = pools_[group];
    std::vector<int>& pages = sequence.tables[group].pages;
    for (int& page : std::span{pages}.subspan(sequence.computed / page_tokens)) {
      if (pool.holders(page) == 1) continue;
      pool.release(page);
      page = pass.copies.emplace_back(PageCopy{group, page, pool.take()}).to;
    }
    while (std::ssize(pages) * page_tokens < sequence.computed + slack + count) pages.push_back(pool.take());
  }
  pass.reach = sequence.reach;
  pass.tokens += count;
  return pass.pieces.emplace_back(Piece{.slot = layout_.first_slot(sequence.number) + sequence.snapshot,
                                        .tables = sequence.tables,
                                        .position = sequence.computed,
                                        .count = count,
                                        .slack = slack});
}

void BlockManager::advance(Sequence& sequence, int count) {
  sequence.computed += count;
  for (std::size_t group = 0; group < pools_.size(); ++group) {
    PageTable& table = sequence.tables[group];
    const auto first_needed = [&](int length) {
      return first_seen_page(length - page_tokens, layout_.groups[group].window);
    };
    for (int& page = table.first_held; page < first_needed(sequence.computed); ++page) {
      const auto is_near = [&](int length) {
        return first_needed(length) <= page && page < length / page_tokens;
      };
      pools_[group].release(table.pages[page], std::ranges::none_of(sequence.junctions, is_near));
    }
  }
}

void BlockManager::cut(Sequence& sequence, int computed) {
  sequence.computed = computed;
  for (std::size_t group = 0; group < pools_.size(); ++group) {
    PageTable& table = sequence.tables[group];
    for (; std::ssize(table.pages) > ceil_div(computed, page_tokens); table.pages.pop_back()) {
      if (std::ssize(table.pages) > table.first_held) pools_[group].release(table.pages.back());
    }
    table.first_held = std::min(table.first_held, static_cast<int>(table.pages.size()));
  }
}

bool BlockManager::can_step(SequenceId id) const {
  const Sequence& sequence = at(id);
  return sequence.computed == sequence.length() && reach_after(sequence, 1) == sequence.reach;
}

int BlockManager::missing_pages(SequenceId id, int more_tokens) const {
  const Sequence& sequence = at(id);
  if (sequence.tables.empty()) return 0;
  return std::max<int>(
      ceil_div(sequence.length() + more_tokens, page_tokens) - std::ssize(sequence.tables[0].pages), 0);
}

void BlockManager::close_piece(SequenceId id, std::span<const int> tokens) {
  Sequence& sequence = at(id);
  sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
  advance(sequence, static_cast<int>(tokens.size()));
}

}  // namespace kjit::models
