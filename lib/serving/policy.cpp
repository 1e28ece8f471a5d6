#include "serving/policy.hpp"

#include <algorithm>
#include <utility>

#include "core/math.hpp"
#include "kernels_src/recurrent/delta_rule_params.h"

namespace kjit::serving {
namespace {

using models::page_tokens;

/// No task begins unless those that run have room for so many more tokens, or it would soon be set aside.
constexpr int claimed_tokens = page_tokens / 2;

/// Bounds the work of one step's planning.
constexpr int most_passed_over = 64;

int pages_for(int tokens) { return ceil_div(tokens, page_tokens); }
int round_down(int value, int multiple) { return value / multiple * multiple; }

}  // namespace

void Policy::remove(Task& task) {
  if (task.sequence) release(task);
  waiting_.erase(task.number);
  if (!task.error || !task.cached_tokens) return;
  // What made it fail may be in the pages that it computed.
  for (const models::Reach reach : config_.reaches(task.length()))
    prefixes_.forget({task.tokens, task.scope, reach}, *task.cached_tokens / page_tokens);
}

void Policy::release(Task& task) {
  ledger_.remove(*std::exchange(task.sequence, {}));
  running_.erase(task.number);
}

void Policy::set_aside(std::shared_ptr<Task> task) {
  release(*task);
  ++counts_.set_aside;
  waiting_.emplace(task->number, std::move(task));
}

SchedulerCounts Policy::counts() const {
  SchedulerCounts counts = counts_;
  counts.waiting = static_cast<int>(waiting_.size());
  counts.running = static_cast<int>(running_.size());
  counts.free_tokens = ledger_.free_tokens();
  return counts;
}

Step Policy::open() {
  claimed_pages_ = 0;
  spare_tokens_ = layout_.chunk - static_cast<int>(running_.size());
  if (continue_running()) admit_waiting();
  return gather();
}

bool Policy::continue_running() {
  bool all_got_on = true;
  int needed_pages = 0;
  for (auto next = running_.begin(); next != running_.end();) {
    const std::shared_ptr<Task> task = next->second;
    const int count = count_for(*task, 1 + spare_tokens_);
    const int pages = pages_for(fed(*task) + count) - pages_for(fed(*task));
    // Longrope turns every key anew once a sequence is long.
    const bool restarts = config_.reach_of(task->length()) != ledger_.reach(*task->sequence);
    const bool fits = needed_pages + pages <= free_pages();
    all_got_on &= fits && count > 0;
    if (restarts || !fits) {
      set_aside(restarts ? task : running_.rbegin()->second);
      next = running_.lower_bound(task->number);
      continue;
    }
    needed_pages += pages;
    ++spare_tokens_;
    if (count > 0) give(task, count);
    ++next;
  }
  return all_got_on;
}

void Policy::admit_waiting() {
  int passed_over = 0;
  for (auto next = waiting_.begin(); next != waiting_.end() && passed_over < most_passed_over;) {
    const std::shared_ptr<Task> task = next->second;
    if (spare_tokens_ == 0 || std::ssize(running_) == rules_.sequences || task->drawing_row) return;
    // The last token is computed in any case, for its logits.
    const int reusable = std::min(task->length() - 1, shareable(*task));
    PrefixTree::Match match = prefixes_.find(
        {std::span{task->tokens}.first(reusable), task->scope, config_.reach_of(task->length())});
    if (const int more = match.length + page_tokens; more <= reusable && is_being_computed(*task, more)) {
      ++passed_over;
      ++next;
    } else if (admit(task, std::move(match))) {
      next = waiting_.erase(next);
    } else {
      return;
    }
  }
}

bool Policy::is_being_computed(const Task& task, int length) const {
  const auto first = [&](const Task& of) { return std::span{of.tokens}.first(length); };
  return std::ranges::any_of(shares_, [&](const Share& share) {
    const Task& other = *share.task;
    return other.number < task.number && other.scope == task.scope &&
           length <= std::min(other.prompt_size, shareable(other)) &&
           fed(other) < std::max(length, other.junction) && std::ranges::equal(first(other), first(task));
  });
}

bool Policy::admit(const std::shared_ptr<Task>& task, PrefixTree::Match match) {
  // The saved state is held meanwhile, or the new sequence might be given its slot.
  if (match.slot) ledger_.slots().share(*match.slot);
  task->sequence = ledger_.resume(std::span{task->tokens}.first(match.length), std::move(match.tables),
                                  config_.reach_of(task->length()));
  if (match.slot) ledger_.slots().release(*match.slot);
  task->junction = match.keys;

  const int count = count_for(*task, spare_tokens_);
  if (count == 0 || claimed_pages_ + claim(*task, match.length) > free_pages()) {
    release(*task);
    return false;
  }
  if (match.slot) copies_.push_back({*match.slot, ledger_.slot(*task->sequence)});
  if (!task->cached_tokens) {
    task->cached_tokens = match.length;
    counts_.cached_tokens += match.length;
    counts_.prompt_tokens += task->prompt_size;
  }
  running_.emplace(task->number, task);
  give(task, count);
  return true;
}

void Policy::give(const std::shared_ptr<Task>& task, int count) {
  shares_.push_back({task, count, fed(*task) + count == task->length()});
  spare_tokens_ -= count;
  claimed_pages_ += claim(*task, fed(*task));
}

int Policy::claim(const Task& task, int fed) {
  return pages_for(std::min(task.length() + claimed_tokens, task.most_fed())) - pages_for(fed);
}

int Policy::shareable(const Task& task) const {
  if (!rules_.reuse_prefixes) return 0;
  return layout_.recurrent && layout_.batch_invariant ? task.prompt_size : task.most_fed();
}

int Policy::count_for(const Task& task, int most) const {
  const int begin = fed(task);
  int end = std::min(task.length(), begin + most);
  if (saves_states()) {
    // A state can be saved only where a step ends, and found only at the end of a page.
    if (end < task.length() && round_down(end, page_tokens) > begin) end = round_down(end, page_tokens);
    for (const int stop : {task.junction, round_down(task.prompt_size - 1, page_tokens)}) {
      if (begin < stop) end = std::min(end, stop);
    }
  }
  if (layout_.recurrent && layout_.batch_invariant) {
    // The prompt's whole chunks go on tensor cores, and all else one by one, even when it is computed again.
    const int chunked = round_down(task.prompt_size, device::delta_chunk);
    end = end < chunked ? round_down(end, device::delta_chunk)
                        : std::min(end, std::max(begin, chunked) + device::delta_chunk - 1);
  }
  return end - begin;
}

/// A pass has one reach, and its single tokens come first.
Step Policy::gather() {
  const auto reach_of = [&](const Share& share) { return ledger_.reach(*share.task->sequence); };
  std::ranges::stable_sort(shares_, {}, [&](const Share& share) {
    return std::pair{reach_of(share), share.count > 1};
  });
  Step step;
  if (!shares_.empty()) step.copies = std::exchange(copies_, {});
  for (const Share& share : shares_) {
    const auto& [task, count, draws] = share;
    if (step.passes.empty() || step.passes.back().reach != reach_of(share))
      step.passes.push_back(
          {.first = step.passes.empty(), .last = reach_of(share) == reach_of(shares_.back())});
    models::Piece& piece = ledger_.open_piece(step.passes.back(), *task->sequence, count);
    if (task->drawing_row) {
      piece.drawn_row = *task->drawing_row;
    } else {
      piece.tokens = &task->tokens[piece.position];
    }
    piece.wanted = draws ? 1 : 0;
    piece.first_row = static_cast<int>(step.rows.size());
    if (draws) step.rows.push_back(task);
  }
  return step;
}

Tasks Policy::close(std::span<const int> drawn) {
  Tasks changed = std::exchange(drawing_, {});
  for (std::shared_ptr<Task>& task : changed) {
    const int token = drawn[*std::exchange(task->drawing_row, {})];
    if (task->has_ended()) {
      task.reset();
    } else {
      task->accept(token);
      counts_.generated_tokens += task->error ? 0 : 1;
    }
  }
  for (const auto& [task, count, draws] : std::exchange(shares_, {})) {
    if (draws) {
      task->drawing_row = static_cast<int>(drawing_.size());
      drawing_.push_back(task);
    }
    if (task->error) continue;
    publish(*task, count);
    ledger_.close_piece(*task->sequence, std::span{task->tokens}.subspan(fed(*task), count));
    if (fed(*task) == task->most_fed()) release(*task);
  }
  for (const std::shared_ptr<Task>& task : changed) {
    if (task && task->has_ended()) remove(*task);
  }
  return changed;
}

/// Before the ledger closes the piece, which lets go of the pages that a window has passed.
void Policy::publish(const Task& task, int count) {
  const int end = fed(task) + count;
  const int first_page = fed(task) / page_tokens;
  const int length = round_down(std::min(end, shareable(task)), page_tokens);
  if (length <= first_page * page_tokens) return;
  std::optional<int> saved;
  if (saves_states() && end == length) {
    saved = ledger_.slots().take();
    copies_.push_back({ledger_.slot(*task.sequence), *saved});
  }
  prefixes_.add(*task.sequence,
                {std::span{task.tokens}.first(length), task.scope, ledger_.reach(*task.sequence)}, first_page,
                saved);
  if (saved) ledger_.slots().release(*saved);
}

}  // namespace kjit::serving
