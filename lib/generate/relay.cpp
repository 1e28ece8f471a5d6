// A scheduler's steps on their way from the first rank to the others.

#include <deque>

#include "core/interrupt.hpp"
#include "generate/loop.hpp"
#include "model/tensor_parallel/ranks_state.hpp"

namespace kjit::models {
namespace {

/// One walk through a step both writes it and reads it. A step that it has read refers to it.
struct Message {
  template <class... T>
  void carry(T&... values) {
    if (next) ((values = static_cast<T>(words[(*next)++])), ...);
    if (!next) (words.push_back(static_cast<int>(values)), ...);
  }

  void carry_each(auto& items, const auto& carry_one) {
    std::size_t size = items.size();
    carry(size);
    items.resize(size);
    std::ranges::for_each(items, carry_one);
  }

  void carry_piece(Piece& piece) {
    int snapshot = piece.first_snapshot.value_or(-1);
    auto& [own_tokens, own_tables] =
        lists.emplace_back(std::vector(piece.tokens, piece.tokens + piece.count),
                           std::vector(piece.tables.begin(), piece.tables.end()));
    const auto carry_word = [&](int& word) { carry(word); };
    carry_each(own_tokens, carry_word);
    carry_each(own_tables, [&](PageTable& table) { carry_each(table.pages, carry_word); });
    carry(snapshot, piece.slot, piece.position, piece.count, piece.wanted, piece.first_row, piece.shift,
          piece.slack);
    if (!next) return;
    piece.tokens = own_tokens.data();
    piece.tables = own_tables;
    if (snapshot >= 0) piece.first_snapshot = snapshot;
  }

  void carry_step(StepPlan& step) {
    const auto carry_copy = [&](PageCopy& copy) { carry(copy.group, copy.from, copy.to, copy.ahead); };
    carry(step.rows);
    carry_each(step.moves, carry_copy);
    carry_each(step.passes, [&](Pass& pass) {
      carry(pass.reach, pass.tokens, pass.first, pass.last);
      carry_each(pass.copies, carry_copy);
      carry_each(pass.slot_copies, [&](SlotCopy& copy) { carry(copy.from, copy.to); });
      carry_each(pass.pieces, [&](Piece& piece) { carry_piece(piece); });
      carry_each(pass.shared, [&](SharedKeys& run) { carry(run.first, run.count, run.pages); });
    });
  }

  std::vector<int> words;
  std::optional<std::size_t> next{};  // if it reads
  std::deque<std::pair<std::vector<int>, std::vector<PageTable>>> lists{};
};

}  // namespace

void send_step(const Ranks& ranks, StepPlan* step) {
  Message message;
  if (step != nullptr) message.carry_step(*step);
  state_of(ranks).from_first(std::move(message.words));
}

void follow_steps(detail::CacheState& cache) {
  for (;; check_interrupt()) {
    Message message{state_of(*cache.config.ranks).from_first({}), 0};
    if (message.words.empty()) return;
    StepPlan step;
    message.carry_step(step);
    run_step(cache, step);
  }
}

}  // namespace kjit::models
