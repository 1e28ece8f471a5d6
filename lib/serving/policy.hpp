// Which tasks run, and with how many tokens. It touches no device, clock or thread.
//
// The oldest task comes first for everything. It therefore always gets on, and every other one in its turn.
#pragma once

#include "serving/prefix_tree.hpp"
#include "serving/task.hpp"

namespace kjit::serving {

struct SlotCopy {
  int from;
  int to;
};

struct Step {
  std::vector<SlotCopy> copies;  // that come first, in this order
  std::vector<models::Pass> passes;
  Tasks rows;  // of the logits: each draws its next token
};

class Policy {
 public:
  struct Rules {
    int sequences;  // that run at once; the ledger's other slots are for saved states
    bool reuse_prefixes;
  };

  Policy(const models::ModelConfig& config, const models::CacheLayout& layout, models::Ledger& ledger,
         const Rules& rules)
      : config_{config}, layout_{layout}, ledger_{ledger}, rules_{rules} {}

  // These two may not come between `open` and `close`.
  void add(const std::shared_ptr<Task>& task) { waiting_.emplace(task->number, task); }
  void remove(Task& task);

  /// Plans a step while the one before is under way. It names that one's tokens by their rows.
  Step open();

  /// Once those tokens are known. Gives the task that took each, or null, and removes those that end.
  Tasks close(std::span<const int> drawn);

  bool is_idle() const { return waiting_.empty() && running_.empty() && drawing_.empty(); }
  SchedulerCounts counts() const;
  const PrefixTree& prefixes() const { return prefixes_; }

 private:
  using Queue = std::map<std::uint64_t, std::shared_ptr<Task>>;

  /// A task's part in the open step.
  struct Share {
    std::shared_ptr<Task> task;
    int count;
    bool draws;
  };

  /// Says whether each got on.
  bool continue_running();
  void admit_waiting();
  bool admit(const std::shared_ptr<Task>& task, PrefixTree::Match match);

  /// Whether an older task is about to compute so many of this one's first tokens.
  bool is_being_computed(const Task& task, int length) const;

  void give(const std::shared_ptr<Task>& task, int count);
  Step gather();

  /// How many tokens to feed next, of at most `most`.
  int count_for(const Task& task, int most) const;

  /// The pages that a task will soon need, beyond those of its first `fed` tokens.
  static int claim(const Task& task, int fed);

  int fed(const Task& task) const { return ledger_.length(*task.sequence); }
  int free_pages() const { return ledger_.free_tokens() / models::page_tokens; }
  bool saves_states() const { return layout_.recurrent && rules_.reuse_prefixes; }

  /// So many of its first tokens are computed as any other task's would be.
  int shareable(const Task& task) const;

  void publish(const Task& task, int count);
  void release(Task& task);
  void set_aside(std::shared_ptr<Task> task);

  const models::ModelConfig& config_;
  const models::CacheLayout& layout_;
  models::Ledger& ledger_;
  const Rules rules_;
  PrefixTree prefixes_{ledger_, layout_};
  Queue waiting_;
  Queue running_;
  Tasks drawing_;  // the rows of the step that was closed last
  std::vector<SlotCopy> copies_;
  SchedulerCounts counts_;

  // Of the open step.
  std::vector<Share> shares_;
  int spare_tokens_ = 0;
  int claimed_pages_ = 0;
};

}  // namespace kjit::serving
