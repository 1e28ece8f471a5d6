// A scheduler's thread: the loop, between an inbox and the replies.

#include "core/interrupt.hpp"
#include "generate/inbox.hpp"

namespace kjit::models {
namespace {

class Worker {
 public:
  Worker(std::unique_ptr<Loop> loop, Inbox& inbox) : loop_{std::move(loop)}, inbox_{inbox} {}

  void run() noexcept {
    std::exception_ptr error;
    try {
      const InterruptScope scope{[&] { return !ranks_ && inbox_.is_closed(); }};  // others need a whole step
      for (read_mail(); !inbox_.is_closed(); read_mail()) {
        if (loop_) loop_->step();
      }
      if (ranks_) send_step(*ranks_, nullptr);
    } catch (...) {
      if (!inbox_.is_closed()) error = std::current_exception();
    }
    inbox_.close(error);
    Tasks left = inbox_.take().tasks;
    for (const auto& [number, task] : unfinished_) left.push_back(task);
    for (const std::shared_ptr<Task>& task : left) {
      task->error = error;
      task->finish = error ? std::nullopt : std::optional{Finish::cancelled};
      deliver(*task);
    }
  }

 private:
  void listen_to(Loop& loop) {
    loop.on_plan = [this](StepPlan& step) {
      for (const StepPlan::Part& part : step.parts) {
        if (!part.task->queued) part.task->queued = std::chrono::steady_clock::now() - part.task->arrival;
      }
      inbox_.publish(loop_->policy);
      if (ranks_) send_step(*ranks_, &step);
    };
    loop.on_news = [this](const std::vector<Policy::News>& all) {
      inbox_.publish(loop_->policy);
      for (const Policy::News& news : all) deliver(*news.task, news.tokens);
    };
  }

  void read_mail() {
    using namespace std::chrono_literals;
    const bool is_idle = !loop_ || loop_->policy.is_idle();
    if (is_idle) inbox_.lend(loop_);
    if (loop_ && !loop_->on_plan) listen_to(*loop_);
    // An idle rank's empty steps tell the others that it lives, and it that they do.
    const auto [tasks, cancelled] = inbox_.take(!is_idle ? 0ms : ranks_ ? 250ms : 24h);
    for (const std::shared_ptr<Task>& task : tasks) add(task);
    for (const std::uint64_t number : cancelled) {
      if (!unfinished_.contains(number)) continue;
      const std::shared_ptr<Task> task = unfinished_[number];
      task->finish = Finish::cancelled;
      loop_->policy.remove(*task);
      inbox_.publish(loop_->policy);
      deliver(*task);
    }
  }

  void add(const std::shared_ptr<Task>& task) {
    if (loop_) return loop_->policy.add(unfinished_[task->number] = task);
    task->error = std::make_exception_ptr(InvalidArgument{"the scheduler is asleep: call wake_up first"});
    inbox_.count_refusal();
    deliver(*task);
  }

  /// Passes on so many of a task's latest tokens, and any end.
  void deliver(Task& task, int tokens = 0) {
    task.reply->write(task, tokens);
    if (task.on_news) task.on_news();
    if (task.has_ended()) unfinished_.erase(task.number);
  }

  std::unique_ptr<Loop> loop_;
  Inbox& inbox_;
  const std::optional<Ranks> ranks_ = loop_->cache.config.ranks;
  std::unordered_map<std::uint64_t, std::shared_ptr<Task>> unfinished_;
};

}  // namespace

void serve(std::unique_ptr<Loop> loop, const std::shared_ptr<Inbox>& inbox) {
  Worker{std::move(loop), *inbox}.run();
}

}  // namespace kjit::models
