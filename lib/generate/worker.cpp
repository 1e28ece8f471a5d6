#include "generate/worker.hpp"

#include <algorithm>
#include <utility>

#include "core/interrupt.hpp"
#include "generate/relay.hpp"

namespace kjit::models {

Worker::Worker(const Model& model, Settings settings, std::shared_ptr<Inbox> inbox)
    : settings_{std::move(settings)}, inbox_{std::move(inbox)}, loop_{model, settings_} {
  loop_.cache.runner.remedy = "make a new scheduler";
  if (loop_.cache.runner.gpu != nullptr)  // no request is to wait for a compile, or for memory
    engine_ = loop_.prepare_megakernel(settings_.pass_sizes(loop_.cache.config)) ? DecoderEngine::megakernel
                                                                                 : DecoderEngine::composed;
  loop_.on_plan = [this](const StepPlan& step) {
    publish();
    if (ranks_) send_step(*ranks_, step);
  };
  loop_.on_news = [this](const std::vector<Policy::News>& all) {
    publish();
    for (const Policy::News& news : all) deliver(*news.task, news.tokens);
  };
  publish();
}

void Worker::run() noexcept {
  std::exception_ptr error;
  try {
    const InterruptScope scope{[&] { return !ranks_ && inbox_->is_closed(); }};  // others need a whole step
    for (read_mail(); !inbox_->is_closed(); read_mail()) loop_.step();
    if (ranks_) send_end(*ranks_);
  } catch (...) {
    if (!inbox_->is_closed()) error = std::current_exception();
  }
  inbox_->close(error);
  Tasks left = inbox_->take().tasks;
  for (const auto& [number, task] : unfinished_) left.push_back(task);
  for (const std::shared_ptr<Task>& task : left) {
    task->error = error;
    task->finish = error ? std::nullopt : std::optional{Finish::cancelled};
    deliver(*task);
  }
}

void Worker::read_mail() {
  using namespace std::chrono_literals;
  // An idle rank's empty steps tell the others that it lives, and it that they do.
  const auto [tasks, cancelled] = inbox_->take(!loop_.policy.is_idle() ? 0ms : ranks_ ? 250ms : 24h);
  for (const std::shared_ptr<Task>& task : tasks) {
    unfinished_.emplace(task->number, task);
    loop_.policy.add(task);
  }
  for (const std::uint64_t number : cancelled) {
    const auto found = unfinished_.find(number);
    if (found == unfinished_.end()) continue;
    const std::shared_ptr<Task> task = found->second;
    task->finish = Finish::cancelled;
    loop_.policy.remove(*task);
    publish();
    deliver(*task);
  }
}

void Worker::deliver(Task& task, int tokens) {
  task.reply->write(task, tokens);
  if (task.on_news) task.on_news();
  if (task.has_ended()) unfinished_.erase(task.number);
}

}  // namespace kjit::models
