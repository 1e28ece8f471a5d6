#include "generate/inbox.hpp"

#include <chrono>
#include <utility>

#include "core/fail.hpp"
#include "core/interrupt.hpp"

namespace kjit::models {

void Inbox::require_open() const {
  if (error_) std::rethrow_exception(error_);
  if (closed_) fail("the scheduler is closed");
}

void Inbox::post(const std::shared_ptr<Task>& task) {
  const std::scoped_lock lock{mutex_};
  require_open();
  task->number = task->reply->number = ++posted_;
  (held_ ? *held_ : mail_).tasks.push_back(task);
  changed_.notify_all();
}

void Inbox::cancel(std::uint64_t number) {
  const std::scoped_lock lock{mutex_};
  const bool is_held = held_ && !held_->tasks.empty() && number >= held_->tasks[0]->number;
  (is_held ? *held_ : mail_).cancelled.push_back(number);
  changed_.notify_all();
}

SchedulerCounts Inbox::counts() const {
  const std::scoped_lock lock{mutex_};
  require_open();
  SchedulerCounts counts = counts_;
  counts.waiting += static_cast<int>(mail_.tasks.size() + (held_ ? held_->tasks.size() : 0));
  return counts;
}

DraftCounts Inbox::draft_counts() const {
  const std::scoped_lock lock{mutex_};
  return drafts_;
}

void Inbox::close(const std::exception_ptr& error) {
  const std::scoped_lock lock{mutex_};
  if (!closed_.exchange(true)) error_ = error;
  if (held_) std::ranges::move(std::exchange(held_->tasks, {}), std::back_inserter(mail_.tasks));
  changed_.notify_all();
}

Inbox::Mail Inbox::take(std::chrono::milliseconds patience) {
  std::unique_lock lock{mutex_};
  if (patience.count() > 0)
    changed_.wait_for(lock, patience,
                      [&] { return closed_ || held_ || !mail_.tasks.empty() || !mail_.cancelled.empty(); });
  counts_.waiting += static_cast<int>(mail_.tasks.size());
  return std::exchange(mail_, {});
}

void Inbox::borrow_loop(const std::function<void(std::unique_ptr<Loop>&)>& use) {
  std::unique_lock lock{mutex_};
  const auto wait_until = [&](const auto& is_due) {
    while (!changed_.wait_for(lock, std::chrono::milliseconds{50}, is_due)) {
      require_open();
      lock.unlock();
      check_interrupt();
      lock.lock();
    }
    require_open();
  };
  wait_until([&] { return !held_; });
  held_.emplace();
  changed_.notify_all();
  const std::shared_ptr<void> giving_back{nullptr, [&](void* /*nothing*/) {
                                            if (!lock) lock.lock();
                                            std::ranges::move(held_->tasks, std::back_inserter(mail_.tasks));
                                            std::ranges::move(held_->cancelled,
                                                              std::back_inserter(mail_.cancelled));
                                            held_.reset();
                                            lent_ = nullptr;
                                            changed_.notify_all();
                                          }};
  wait_until([&] { return lent_ != nullptr; });
  std::unique_ptr<Loop>& loop = *lent_;
  lock.unlock();
  use(loop);
  if (loop) publish(loop->policy);
}

void Inbox::lend(std::unique_ptr<Loop>& loop) {
  std::unique_lock lock{mutex_};
  if (!held_ || !mail_.tasks.empty()) return;
  lent_ = &loop;
  changed_.notify_all();
  changed_.wait(lock, [&] { return lent_ == nullptr; });
}

void Inbox::count_refusal() {
  const std::scoped_lock lock{mutex_};
  --counts_.waiting;
}

void Inbox::publish(const Policy& policy) {
  const std::scoped_lock lock{mutex_};
  counts_ = policy.counts();
  drafts_ = policy.draft_counts();
}

}  // namespace kjit::models

namespace kjit::detail {

void ReplyState::write(models::Task& task, int tokens) {
  {
    const std::scoped_lock lock{mutex_};
    part_.tokens.insert(part_.tokens.end(), task.tokens.end() - tokens, task.tokens.end());
    std::ranges::move(task.scores, std::back_inserter(part_.log_probs));
    task.scores.clear();
    if (tokens > 0 && !task.prompt_scores.empty())
      part_.prompt_log_probs = std::exchange(task.prompt_scores, {});
    if (task.queued) part_.queued_seconds = task.queued->count();
    part_.cached_tokens = task.cached_tokens.value_or(0);
    part_.finish = task.finish;
    error_ = task.error;
  }
  changed_.notify_all();
}

ReplyPart ReplyState::read(Until until) {
  using namespace std::chrono_literals;
  const auto is_due = [&] {
    return until == Until::now || has_ended() || (until == Until::news && !part_.tokens.empty());
  };
  for (;; check_interrupt()) {
    std::unique_lock lock{mutex_};
    if (!changed_.wait_for(lock, 50ms, is_due)) continue;
    if (error_ && (until == Until::end || part_.tokens.empty())) std::rethrow_exception(error_);
    return {std::exchange(part_.tokens, {}),
            std::exchange(part_.log_probs, {}),
            part_.finish,
            part_.cached_tokens,
            std::exchange(part_.prompt_log_probs, {}),
            part_.queued_seconds};
  }
}

void ReplyState::cancel() {
  if (const std::scoped_lock lock{mutex_}; has_ended()) return;
  if (const auto inbox = inbox_.lock()) inbox->cancel(number);
}

}  // namespace kjit::detail
