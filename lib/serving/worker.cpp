#include "serving/worker.hpp"

#include <algorithm>
#include <utility>

#include "core/interrupt.hpp"
#include "serving/relay.hpp"

namespace kjit::serving {

Worker::Worker(std::shared_ptr<const detail::ModelState> model, const Settings& settings,
               std::shared_ptr<Inbox> inbox)
    : settings_{settings},
      inbox_{std::move(inbox)},
      cache_{std::move(model), settings.cache, settings.extras},
      policy_{cache_.model->config, cache_.layout, cache_.ledger, settings.rules} {
  cache_.remedy = "make a new scheduler";
  if (cache_.gpu != nullptr) {
    // No request is to wait for a compile, or for memory.
    const std::vector<int> sizes = settings.pass_sizes(cache_.model->config);
    cache_.prepare_megakernel(sizes);
    engine_ = !sizes.empty() && cache_.prepare_megakernel({1}) ? DecoderEngine::megakernel
                                                               : DecoderEngine::composed;
  }
  inbox_->publish(policy_.counts());
}

void Worker::run() noexcept {
  std::exception_ptr error;
  try {
    const InterruptScope scope{[&] { return !ranks_ && inbox_->is_closed(); }};  // others need a whole step
    for (read_mail(); !inbox_->is_closed(); read_mail()) step();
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
  const auto [tasks, cancelled] = inbox_->take(!policy_.is_idle() ? 0ms : ranks_ ? 250ms : 24h);
  for (const std::shared_ptr<Task>& task : tasks) {
    unfinished_.emplace(task->number, task);
    policy_.add(task);
  }
  for (const std::uint64_t number : cancelled) {
    const auto found = unfinished_.find(number);
    if (found == unfinished_.end()) continue;
    const std::shared_ptr<Task> task = found->second;
    task->finish = Finish::cancelled;
    dismiss(*task);
  }
}

void Worker::step() {
  Step step = policy_.open();
  inbox_->publish(policy_.counts());
  for (models::Pass& pass : step.passes) drawer_->supply(pass);
  if (ranks_) send_step(*ranks_, step);
  const ConstTensorView logits = run_step(cache_, step);
  const std::span<const int> drawn = drawer_->wait();
  cache_.require_sound();
  const Tasks changed = policy_.close(drawn);
  inbox_->publish(policy_.counts());
  for (int row = 0; row < std::ssize(changed); ++row) {
    if (changed[row]) deliver(*changed[row], changed[row]->error ? std::nullopt : std::optional{row});
  }
  drawer_->start(logits, step.rows);
  for (const std::shared_ptr<Task>& task : step.rows) {
    if (task->error && unfinished_.contains(task->number)) dismiss(*task);
  }
}

void Worker::deliver(const Task& task, std::optional<int> row) {
  task.reply->write(
      task, row.has_value(),
      row && task.log_probs ? std::optional{drawer_->log_probs(*row, *task.log_probs)} : std::nullopt);
  if (task.on_news) task.on_news();
  if (task.has_ended()) unfinished_.erase(task.number);
}

void Worker::dismiss(Task& task) {
  policy_.remove(task);
  inbox_->publish(policy_.counts());
  deliver(task);
}

}  // namespace kjit::serving
