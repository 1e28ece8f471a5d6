#include "generate/relay.hpp"

#include <deque>

#include "core/interrupt.hpp"
#include "model/tensor_parallel/ranks_state.hpp"

namespace kjit::models {
namespace {

class Writer {
 public:
  void put(std::initializer_list<int> values) { words.insert(words.end(), values); }

  void put_list(std::span<const int> values) {
    put({static_cast<int>(values.size())});
    words.insert(words.end(), values.begin(), values.end());
  }

  void put_each(const auto& items, const auto& put_one) {
    put({static_cast<int>(items.size())});
    for (const auto& item : items) put_one(item);
  }

  void put_piece(const Piece& piece) {
    put_each(piece.tables, [&](const PageTable& table) { put_list(table.pages); });
    put_list({piece.tokens, static_cast<std::size_t>(piece.count)});
    put({piece.first_snapshot.value_or(-1), piece.slot, piece.position, piece.count, piece.wanted,
         piece.first_row, piece.shift, piece.slack});
  }

  void put_pass(const Pass& pass) {
    put({static_cast<int>(pass.reach), pass.tokens, pass.first, pass.last});
    put_each(pass.copies, [&](const PageCopy& copy) { put({copy.group, copy.from, copy.to}); });
    put_each(pass.slot_copies, [&](const SlotCopy& copy) { put({copy.from, copy.to}); });
    put_each(pass.pieces, [&](const Piece& piece) { put_piece(piece); });
  }

  std::vector<int> words;
};

/// The step refers to it and to its words.
class Reader {
 public:
  explicit Reader(std::span<const int> words) : words_{words} {}

  StepPlan take_step() {
    StepPlan step{.rows = take()};
    for (int left = take(); left > 0; --left) step.passes.push_back(take_pass());
    return step;
  }

 private:
  int take() { return words_[next_++]; }

  std::span<const int> take_list() {
    const std::size_t size = take();
    next_ += size;
    return words_.subspan(next_ - size, size);
  }

  Piece take_piece() {
    std::vector<PageTable>& tables = tables_.emplace_back(take());
    for (PageTable& table : tables) std::ranges::copy(take_list(), std::back_inserter(table.pages));
    const int* tokens = take_list().data();
    const int snapshot = take();
    return {take(), tables, take(), take(),
            tokens, take(), take(), snapshot < 0 ? std::nullopt : std::optional{snapshot},
            take(), take()};
  }

  Pass take_pass() {
    Pass pass{{}, {}, static_cast<Reach>(take()), take(), take() != 0, take() != 0};
    for (int left = take(); left > 0; --left) pass.copies.push_back({take(), take(), take()});
    for (int left = take(); left > 0; --left) pass.slot_copies.push_back({take(), take()});
    for (int left = take(); left > 0; --left) pass.pieces.push_back(take_piece());
    return pass;
  }

  std::span<const int> words_;
  std::size_t next_ = 0;
  std::deque<std::vector<PageTable>> tables_;
};

}  // namespace

void send_step(const Ranks& ranks, const StepPlan& step) {
  Writer message;
  message.put({step.rows});
  message.put_each(step.passes, [&](const Pass& pass) { message.put_pass(pass); });
  state_of(ranks).from_first(std::move(message.words));
}

void send_end(const Ranks& ranks) { state_of(ranks).from_first({}); }

void follow_steps(detail::CacheState& cache) {
  for (;; check_interrupt()) {
    const std::vector<int> words = state_of(*cache.config.ranks).from_first({});
    if (words.empty()) return;
    Reader message{words};
    run_step(cache, message.take_step());
  }
}

}  // namespace kjit::models
