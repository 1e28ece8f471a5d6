#include "generate/policy.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/math.hpp"
#include "kernels_src/recurrent/sequences.h"
#include "kv_cache/shared_keys.hpp"

namespace kjit::models {
namespace {

/// No task begins unless those that run have room for so many more tokens, or it would soon be preempted.
constexpr int claimed_tokens = page_tokens / 2;

/// Once a larger batch would gain nothing, they need room for most of their answers, up to so many tokens.
constexpr int most_expected_tokens = 1024;

/// Bounds the work of one step's planning.
constexpr int most_passed_over = 64;

int pages_for(int tokens) { return ceil_div(tokens, page_tokens); }
int round_down(int value, int multiple) { return value / multiple * multiple; }

}  // namespace

void Policy::remove(Task& task) {
  if (task.borrows_sequence) {
    running_.erase(task.number);
    std::erase_if(drawing_, [&](const auto& each) { return each.get() == &task; });
    task.row.reset();
    return task.drafts.clear();
  }
  if (task.sequence) release(task);
  waiting_.erase(task.number);
  if (!task.error || !task.cached_tokens) return;
  // What made it fail may be in the pages that it computed.
  for (const Reach reach : config_.reaches(task.length()))
    prefixes_.forget({task.tokens, task.scope, reach}, *task.cached_tokens / page_tokens);
}

void Policy::adopt(const std::shared_ptr<Task>& task) {
  task->borrows_sequence = true;
  task->row = static_cast<int>(drawing_.size());
  drawing_.push_back(task);
  running_.emplace(task->number, task);
}

void Policy::release(Task& task) {
  blocks_.remove(*std::exchange(task.sequence, {}));
  running_.erase(task.number);
}

void Policy::preempt(std::shared_ptr<Task> task) {
  release(*task);
  ++counts_.set_aside;
  waiting_.emplace(task->number, std::move(task));
}

SchedulerCounts Policy::counts() const {
  SchedulerCounts counts = counts_;
  counts.waiting = static_cast<int>(waiting_.size());
  counts.running = static_cast<int>(running_.size());
  counts.free_tokens = blocks_.free_tokens();
  return counts;
}

StepPlan Policy::open() {
  parts_.clear();
  needed_pages_ = claimed_pages_ = expected_pages_ = 0;
  spare_tokens_ = layout_.chunk - static_cast<int>(running_.size());
  spare_rows_ = layout_.rows - static_cast<int>(running_.size());
  const int held_back = std::max(spare_tokens_ - paced_tokens(), 0);
  spare_tokens_ -= held_back;
  if (continue_running()) admit_waiting();
  spare_tokens_ += held_back;
  if (drafter_ != nullptr) add_drafts();
  return gather();
}

int Policy::paced_tokens() {
  Pace::Load load{};
  const auto add_prompt = [&](const Task& task, int tokens) {
    if (load.prompts++ == 0) load.oldest = task.number;
    load.newest = task.number;
    load.backlog += tokens;
  };
  for (const auto& [number, task] : running_) {
    if (const int left = task->length() - fed(*task); left > 1) add_prompt(*task, left);
  }
  const auto running = static_cast<int>(running_.size());
  load.streams = running - load.prompts;
  for (const auto& [number, task] : waiting_ | std::views::take(rules_.sequences - running))
    add_prompt(*task, task->length());
  return std::max(pace_.step_tokens(load) - running, 0);
}

bool Policy::continue_running() {
  bool all_got_on = true;
  for (auto next = running_.begin(); next != running_.end();) {
    const std::shared_ptr<Task> task = next->second;
    const int count = count_for(*task, 1 + spare_tokens_, 1 + spare_rows_);
    // Longrope turns every key anew once a sequence is long.
    const bool restarts = config_.reach_of(task->length()) != blocks_.reach(*task->sequence);
    const bool fits = needed_pages_ + missing_pages(*task, count) <= free_pages();
    all_got_on &= fits && count > 0;
    if (restarts || !fits) {
      preempt(restarts ? task : running_.rbegin()->second);
      next = running_.lower_bound(task->number);
      continue;
    }
    ++spare_tokens_;
    ++spare_rows_;
    if (count > 0) give(task, count);
    ++next;
  }
  return all_got_on;
}

void Policy::admit_waiting() {
  int passed_over = 0;
  for (auto next = waiting_.begin(); next != waiting_.end() && passed_over < most_passed_over;) {
    const std::shared_ptr<Task> task = next->second;
    if (spare_tokens_ == 0 || spare_rows_ == 0 || std::ssize(running_) == rules_.sequences || task->row)
      return;
    const int reusable = this->reusable(*task);
    PrefixCache::Match match = prefixes_.find(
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
  return std::ranges::any_of(parts_, [&](const StepPlan::Part& part) {
    const Task& other = *part.task;
    return other.number < task.number && other.scope == task.scope &&
           length <= std::min(other.prompt_size, shareable(other)) &&
           fed(other) < std::max(length, other.junction) && std::ranges::equal(first(other), first(task));
  });
}

bool Policy::admit(const std::shared_ptr<Task>& task, PrefixCache::Match match) {
  // The saved state is held meanwhile, or the new sequence might be given its slot.
  if (match.slot) blocks_.slots().share(*match.slot);
  task->sequence = blocks_.resume(std::span{task->tokens}.first(match.length), std::move(match.tables),
                                  config_.reach_of(task->length()));
  if (match.slot) blocks_.slots().release(*match.slot);
  task->junction = match.keys;
  blocks_.set_junctions(*task->sequence, {task->junction, task->prompt_size});

  const bool crowds = pace_.is_saturated(static_cast<int>(running_.size())) &&
                      expected_pages_ + expected(*task, match.length) > free_pages();
  if (crowds || count_for(*task, spare_tokens_, spare_rows_) == 0 ||
      claimed_pages_ + claim(*task, match.length) + blocks_.pages_on_host(*task->sequence) > free_pages()) {
    release(*task);
    return false;
  }
  blocks_.bring_back(*task->sequence);
  if (!layout_.recurrent) reuse_part_of_page(*task);
  if (match.slot) slot_copies().push_back({layout_.first_slot(*match.slot), blocks_.slot(*task->sequence)});
  if (!task->cached_tokens) {
    task->cached_tokens = fed(*task);
    counts_.cached_tokens += fed(*task);
    counts_.prompt_tokens += task->prompt_size;
  }
  running_.emplace(task->number, task);
  give(task, count_for(*task, spare_tokens_, spare_rows_));
  return true;
}

/// Many requests that part within one page would each compute its start. They reuse it in steps, so that
/// nobody can guess another's prompt token by token.
void Policy::reuse_part_of_page(const Task& task) {
  constexpr int step = 32;
  const int begin = fed(task);
  const auto own = std::span{task.tokens}.subspan(begin, std::min(reusable(task) - begin, page_tokens - 1));
  int most = 0;
  const Task* best = nullptr;
  for (const auto& [number, other] : running_) {
    if (begin == 0 || most + step > std::ssize(own)) break;
    if (other->error || std::ssize(other->tokens) <= begin || other->tokens[begin] != own[0]) continue;
    const auto theirs = blocks_.tokens(*other->sequence).subspan(std::min(begin, fed(*other)));
    const int common =
        round_down(static_cast<int>(std::ranges::mismatch(own, theirs).in1 - own.begin()), step);
    if (common <= most || !blocks_.branches_from(*task.sequence, *other->sequence)) continue;
    most = common;
    best = other.get();
  }
  if (best != nullptr) blocks_.copy_tokens(*task.sequence, *best->sequence, most);
}

void Policy::give(const std::shared_ptr<Task>& task, int count) {
  StepPlan::Part& part =
      parts_.emplace_back(StepPlan::Part{task, count, fed(*task) + count == task->length()});
  if (count == 1 && part.draws)
    part.ids = {task->row ? layout_.drawn_id(device::Drawn::next_token, *task->row) : task->tokens.back()};
  if (task->scores_prompt())
    part.scoring = std::max(std::min(fed(*task) + count, task->prompt_size - 1) - task->scored, 0);
  spare_tokens_ -= count;
  spare_rows_ -= part.scoring + (part.draws ? 1 : 0);
  needed_pages_ += missing_pages(*task, count);
  claimed_pages_ += std::max(claim(*task, fed(*task)), missing_pages(*task, count));
  expected_pages_ += expected(*task, fed(*task));
}

/// They take only what is left over, so they preempt nothing and hold up no prompt.
void Policy::add_drafts() {
  std::vector<DraftBudget::Claim> claims;
  std::vector<StepPlan::Part*> claiming;
  for (StepPlan::Part& part : parts_) {
    const Task& task = *part.task;
    if (part.ids.empty() || task.has_ended() || !task.may_draft) continue;
    const int most = std::min(layout_.drafts, room_for_drafts(task));
    if (most <= 0) continue;
    claims.push_back({&task, most});
    claiming.push_back(&part);
  }
  budget->count_tokens(claims.size());
  budget->share(claims, load_of(parts_), std::min(spare_tokens_, spare_rows_));
  for (std::size_t i = 0; i < claims.size(); ++i) {
    const auto& [task, most, chances, count] = claims[i];
    if (count == 0) continue;
    const int more_pages = missing_pages(*task, 1 + count) - missing_pages(*task, 1);
    if (needed_pages_ + more_pages > free_pages()) continue;
    drafter_->propose(*task, count, claiming[i]->ids);
    needed_pages_ += more_pages;
  }
}

DraftBudget::Load Policy::load_of(const std::vector<StepPlan::Part>& parts) {
  DraftBudget::Load load{};
  for (const StepPlan::Part& part : parts) load = {load.tokens + part.count, load.keys + part.task->length()};
  return load;
}

/// Each keeps a draft, and so its place among the pieces.
void Policy::trim(StepPlan& step) const {
  std::vector<DraftBudget::Claim> claims;
  for (const StepPlan::Part& part : step.parts) {
    if (!part.chances.empty()) claims.push_back({part.task.get(), part.drafts(), part.chances});
  }
  if (claims.empty()) return;
  budget->share(claims, load_of(step.parts), step.rows);
  auto claim = claims.begin();
  auto part = step.parts.begin();
  step.rows = 0;
  for (Pass& pass : step.passes) {
    for (Piece& piece : pass.pieces) {
      const int dropped = part->chances.empty() ? 0 : part->drafts() - std::max(claim++->count, 1);
      part->ids.resize(part->ids.size() - dropped);
      for (int* count : {&pass.tokens, &piece.count, &piece.wanted}) *count -= dropped;
      piece.first_row = part++->row = std::exchange(step.rows, step.rows + piece.wanted);
    }
  }
}

int Policy::room_for_drafts(const Task& task) const {
  if (!blocks_.has_snapshots(*task.sequence)) return 0;
  int end = std::min(task.most_fed(), layout_.max_context);
  if (blocks_.reach(*task.sequence) == Reach::near) end = std::min(end, config_.near_positions - 1);
  // The next step would overwrite the state after a page's last token before it was saved.
  if (saves_states()) end = std::min(end, round_down(fed(task), page_tokens) + page_tokens - 1);
  return end - (fed(task) + slack(task) + 1);
}

int Policy::claim(const Task& task, int fed) {
  return pages_for(std::min(task.length() + claimed_tokens, task.most_fed())) - pages_for(fed);
}

int Policy::expected(const Task& task, int fed) {
  const int left = task.most_fed() - task.length();
  return pages_for(task.length() + std::min(left - left / 8, most_expected_tokens)) - pages_for(fed);
}

/// The last token is computed in any case, for its logits.
int Policy::reusable(const Task& task) const {
  return std::min(task.scores_prompt() ? task.scored : task.length() - 1, shareable(task));
}

int Policy::shareable(const Task& task) const {
  if (!rules_.reuse_prefixes) return 0;
  return layout_.recurrent && layout_.batch_invariant ? task.prompt_size : task.most_fed();
}

int Policy::count_for(const Task& task, int most, int rows) const {
  const int begin = fed(task);
  int end = std::min(task.length(), begin + most);
  if (task.scores_prompt()) end = std::min(end, task.scored + rows);
  if (saves_states()) {
    // A state can be saved only where a step ends, and found only at the end of a page.
    if (end < task.length() && round_down(end, page_tokens) > begin) end = round_down(end, page_tokens);
    for (const int stop : {task.junction, round_down(task.prompt_size - 1, page_tokens)}) {
      if (begin < stop) end = std::min(end, stop);
    }
  }
  if (layout_.recurrent && layout_.batch_invariant) {
    // The prompt's whole chunks go on tensor cores, and all else one by one, even when it is computed again.
    const int chunked = round_down(task.prompt_size, device::recurrent_chunk);
    end = end < chunked ? round_down(end, device::recurrent_chunk)
                        : std::min(end, std::max(begin, chunked) + device::recurrent_chunk - 1);
  }
  return end - begin;
}

std::vector<SlotCopy>& Policy::slot_copies() {
  for (const auto& [from, to, ahead] : blocks_.slots().take_moves())
    copies_.push_back({layout_.first_slot(from), layout_.first_slot(to)});
  return copies_;
}

std::span<const int> Policy::shared_pages(const Task& task) const {
  if (!layout_.shares_keys()) return {};
  const int group = layout_.group_of(0);
  const std::vector<int>& pages = blocks_.tables(*task.sequence)[group].pages;
  return {pages.begin(),
          std::ranges::find_if(pages, [&](int page) { return blocks_.pages(group).holders(page) == 1; })};
}

/// A pass has one reach. Its single tokens come first, and sequences that share pages are neighbours.
void Policy::sort(std::vector<StepPlan::Part>& parts) const {
  struct Key {
    std::pair<Reach, bool> kind;
    std::span<const int> pages;
    StepPlan::Part part;
  };
  std::vector<Key> keys;
  keys.reserve(parts.size());
  for (StepPlan::Part& part : parts) {
    const Task& task = *part.task;
    keys.push_back({{blocks_.reach(*task.sequence), part.count + part.drafts() > 1},
                    shared_pages(task),
                    std::move(part)});
  }
  std::ranges::stable_sort(keys, [](const Key& a, const Key& b) {
    return a.kind != b.kind ? a.kind < b.kind : std::ranges::lexicographical_compare(a.pages, b.pages);
  });
  std::ranges::transform(keys, parts.begin(), [](Key& key) { return std::move(key.part); });
}

StepPlan Policy::gather() {
  const auto reach_of = [&](const StepPlan::Part& part) { return blocks_.reach(*part.task->sequence); };
  StepPlan step{.parts = std::exchange(parts_, {})};
  sort(step.parts);
  for (StepPlan::Part& part : step.parts) {
    const Task& task = *part.task;
    if (step.passes.empty() || step.passes.back().reach != reach_of(part))
      step.passes.push_back({.first = step.passes.empty(),
                             .last = reach_of(part) == reach_of(step.parts.back()),
                             .slot_copies = std::exchange(slot_copies(), {})});
    Piece& piece =
        blocks_.open_piece(step.passes.back(), *task.sequence, part.count + part.drafts(), slack(task));
    piece.tokens = part.ids.empty() ? &task.tokens[piece.position] : part.ids.data();
    piece.wanted = part.scoring + (part.draws ? 1 + part.drafts() : 0);
    piece.first_row = part.row = std::exchange(step.rows, step.rows + piece.wanted);
    part.shifted = piece.slack > 0;
    if (part.shifted || part.drafts() > 0) piece.first_snapshot = blocks_.first_slot(*task.sequence);
    if (!part.shifted) continue;
    piece.shift = layout_.drawn_id(device::Drawn::accepted, *task.row);
    piece.slot = layout_.drawn_id(device::Drawn::slot, *task.row);
  }
  for (Pass& pass : step.passes) pass.shared = find_shared_keys(pass, layout_);
  step.moves = blocks_.take_moves(load_of(step.parts).tokens);
  return step;
}

std::vector<Policy::News> Policy::accept(const Verdicts& verdicts) {
  std::vector<News> all;
  for (const std::shared_ptr<Task>& task : std::exchange(drawing_, {})) {
    task->scoring = 0;
    if (!task->row) continue;
    const int row = *std::exchange(task->row, {});
    const int drafts = static_cast<int>(std::exchange(task->drafts, {}).size());
    if (task->has_ended()) continue;
    const int accepted = verdicts.accepted[row];
    const int left = task->tokens_left();
    for (int i = 0; i <= accepted && !task->has_ended(); ++i) task->take(verdicts.tokens[row + i]);
    const int taken = all.emplace_back(News{task, row, left - task->tokens_left()}).tokens;
    counts_.generated_tokens += taken;
    if (drafts == 0) continue;
    const int kept = std::min(accepted, taken);
    draft_counts_ = {draft_counts_.checked + drafts, draft_counts_.accepted + kept};
    if (!task->has_ended()) budget->learn(*task, drafts, accepted);
    if (!task->sequence) continue;
    blocks_.use_snapshot(*task->sequence, kept);
    advance(*task, kept);
  }
  return all;
}

void Policy::close(StepPlan& step) {
  for (StepPlan::Part& part : step.parts) {
    Task& task = *part.task;
    task.scoring_row = part.row;
    task.scored += task.scoring = part.scoring;
    if (part.draws || part.scoring > 0) drawing_.push_back(part.task);
    if (part.draws) {
      task.row = part.row + part.scoring;
      task.drafts.assign(part.ids.end() - part.drafts(), part.ids.end());
      task.first_snapshot = blocks_.first_slot(*task.sequence);
    }
    if (task.error || (task.finish && part.shifted)) continue;  // it may have ended among its drafts
    if (part.shifted || part.drafts() > 0) blocks_.use_snapshot(*task.sequence, 0);
    advance(task, part.count);
    if (fed(task) == task.most_fed() && !task.borrows_sequence) release(task);
  }
}

/// Pages are published first, since closing a piece lets go of those that a window has passed.
void Policy::advance(const Task& task, int count) {
  const int end = fed(task) + count;
  const int first_page = fed(task) / page_tokens;
  if (const int length = round_down(std::min(end, shareable(task)), page_tokens);
      length > first_page * page_tokens) {
    const std::optional<int> saved =
        saves_states() && end == length ? std::optional{blocks_.slots().take()} : std::nullopt;
    if (saved) slot_copies().push_back({blocks_.slot(*task.sequence), layout_.first_slot(*saved)});
    prefixes_.add(*task.sequence,
                  {std::span{task.tokens}.first(length), task.scope, blocks_.reach(*task.sequence)},
                  first_page, saved);
    if (saved) blocks_.slots().release(*saved);
  }
  blocks_.close_piece(*task.sequence, std::span{task.tokens}.subspan(fed(task), count));
}

}  // namespace kjit::models
