#include "serving/worker.hpp"

#include <algorithm>
#include <utility>

#include "core/interrupt.hpp"

namespace kjit::serving {

Worker::Worker(std::shared_ptr<const detail::ModelState> model, const Settings& settings,
               std::shared_ptr<Inbox> inbox)
    : inbox_{std::move(inbox)},
      cache_{std::move(model), settings.cache, settings.extras},
      policy_{cache_.model->config, cache_.layout, cache_.ledger, settings.rules} {
  cache_.remedy = "make a new scheduler";
  // No request is to wait for a compile.
  if (cache_.gpu != nullptr)
    cache_.prepare_megakernel(settings.pass_sizes(cache_.model->config), settings.cache.engine.has_value());
  inbox_->publish(policy_.counts());
}

void Worker::run() noexcept {
  std::exception_ptr error;
  try {
    const InterruptScope scope{[&] { return inbox_->is_closed(); }};
    for (read_mail(); !inbox_->is_closed(); read_mail()) step();
  } catch (...) {
    if (!inbox_->is_closed()) error = std::current_exception();
  }
  inbox_->close(error);
  Tasks left = inbox_->take(false).tasks;
  for (const auto& [number, task] : unfinished_) left.push_back(task);
  for (const std::shared_ptr<Task>& task : left) {
    task->error = error;
    task->finish = error ? std::nullopt : std::optional{Finish::cancelled};
    deliver(*task);
  }
}

void Worker::read_mail() {
  const auto [tasks, cancelled] = inbox_->take(policy_.is_idle());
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
  const ConstTensorView logits = forward(step);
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

ConstTensorView Worker::forward(Step& step) {
  for (const auto& [from, to] : step.copies) cache_.engine->copy_slot(from, to);
  const ConstTensorView logits = cache_.engine->begin_batch(static_cast<int>(step.rows.size()));
  for (models::Pass& pass : step.passes) {
    drawer_->supply(pass);
    cache_.run(pass, cache_.usual_engine);
  }
  return logits;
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
