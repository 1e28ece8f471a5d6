// All that other threads share with a scheduler's own.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "generate/loop.hpp"

namespace kjit::models {

class Inbox {
 public:
  struct Mail {
    Tasks tasks;
    std::vector<std::uint64_t> cancelled;  // by number
  };

  /// Gives it its number. Throws if the inbox is closed, as `counts` does.
  void post(const std::shared_ptr<Task>& task);
  void cancel(std::uint64_t number);
  SchedulerCounts counts() const;
  DraftCounts draft_counts() const;

  /// With no error, it was asked for.
  void close(const std::exception_ptr& error = {});
  bool is_closed() const { return closed_; }

  /// Waits until the tasks posted so far have ended, and holds later ones back while `use` has the loop.
  /// There is none while the scheduler sleeps.
  void borrow_loop(const std::function<void(std::unique_ptr<Loop>&)>& use);

  // For the scheduler's thread.
  Mail take(std::chrono::milliseconds patience = {});

  /// Of an idle loop: if a borrower's turn has come, this waits until it is over.
  void lend(std::unique_ptr<Loop>& loop);
  void publish(const Policy& policy);
  void count_refusal();  // of a task that it has taken

 private:
  void require_open() const;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Mail mail_;
  std::optional<Mail> held_;               // that has come since a borrower did
  std::unique_ptr<Loop>* lent_ = nullptr;  // to that one
  std::uint64_t posted_ = 0;
  SchedulerCounts counts_;
  DraftCounts drafts_;
  std::atomic<bool> closed_ = false;
  std::exception_ptr error_;
};

/// Runs the loop until the inbox is closed, and then ends every task.
void serve(std::unique_ptr<Loop> loop, const std::shared_ptr<Inbox>& inbox);

}  // namespace kjit::models

namespace kjit::detail {

class ReplyState {
 public:
  explicit ReplyState(std::weak_ptr<models::Inbox> inbox) : inbox_{std::move(inbox)} {}

  /// Takes so many of the task's latest tokens, their log-probabilities, and its end if that has come.
  void write(models::Task& task, int tokens);

  enum class Until { now, news, end };
  ReplyPart read(Until until);

  void cancel();

  std::uint64_t number = 0;  // the task's

 private:
  bool has_ended() const { return part_.finish || error_; }

  const std::weak_ptr<models::Inbox> inbox_;
  std::mutex mutex_;
  std::condition_variable changed_;
  ReplyPart part_;
  std::exception_ptr error_;
};

}  // namespace kjit::detail
