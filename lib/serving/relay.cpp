#include "serving/relay.hpp"

#include <deque>

#include "core/interrupt.hpp"
#include "models/ranks/ranks_state.hpp"

namespace kjit::serving {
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

  void put_piece(const models::Piece& piece) {
    put_each(piece.tables, [&](const models::PageTable& table) { put_list(table.pages); });
    put_list({piece.tokens, piece.tokens != nullptr ? static_cast<std::size_t>(piece.count) : 0});
    put({piece.slot, piece.position, piece.count, piece.drawn_row, piece.wanted, piece.first_row});
  }

  void put_pass(const models::Pass& pass) {
    put({static_cast<int>(pass.reach), pass.tokens, pass.first, pass.last});
    put_each(pass.copies, [&](const models::PageCopy& copy) { put({copy.group, copy.from, copy.to}); });
    put_each(pass.pieces, [&](const models::Piece& piece) { put_piece(piece); });
  }

  std::vector<int> words;
};

/// The step refers to it and to its words.
class Reader {
 public:
  explicit Reader(std::span<const int> words) : words_{words} {}

  Step take_step() {
    Step step;
    step.rows.resize(take());
    for (int left = take(); left > 0; --left) step.copies.push_back({take(), take()});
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

  models::Piece take_piece() {
    std::vector<models::PageTable>& tables = tables_.emplace_back(take());
    for (models::PageTable& table : tables) std::ranges::copy(take_list(), std::back_inserter(table.pages));
    const std::span<const int> tokens = take_list();
    return {take(), tables, take(), take(), tokens.empty() ? nullptr : tokens.data(), take(), take(), take()};
  }

  models::Pass take_pass() {
    models::Pass pass{{}, {}, static_cast<models::Reach>(take()), take(), take() != 0, take() != 0};
    for (int left = take(); left > 0; --left) pass.copies.push_back({take(), take(), take()});
    for (int left = take(); left > 0; --left) pass.pieces.push_back(take_piece());
    return pass;
  }

  std::span<const int> words_;
  std::size_t next_ = 0;
  std::deque<std::vector<models::PageTable>> tables_;
};

}  // namespace

ConstTensorView run_step(detail::CacheState& cache, const Step& step) {
  for (const auto& [from, to] : step.copies) cache.engine->copy_slot(from, to);
  const ConstTensorView logits = cache.engine->begin_batch(static_cast<int>(step.rows.size()));
  for (const models::Pass& pass : step.passes) cache.run(pass, cache.usual_engine);
  return logits;
}

void send_step(const Ranks& ranks, const Step& step) {
  Writer message;
  message.put({static_cast<int>(step.rows.size())});
  message.put_each(step.copies, [&](const SlotCopy& copy) { message.put({copy.from, copy.to}); });
  message.put_each(step.passes, [&](const models::Pass& pass) { message.put_pass(pass); });
  state_of(ranks).from_first(std::move(message.words));
}

void send_end(const Ranks& ranks) { state_of(ranks).from_first({}); }

void follow_steps(detail::CacheState& cache) {
  for (;; check_interrupt()) {
    const std::vector<int> words = state_of(*cache.model->config.ranks).from_first({});
    if (words.empty()) return;
    Reader message{words};
    run_step(cache, message.take_step());
  }
}

}  // namespace kjit::serving
