// Continuous batching: which tasks run, and with how many tokens of their prompts and drafts. It touches no
// device, clock or thread.
//
// The oldest task comes first for everything. It therefore always gets on, and every other one in its turn.
#pragma once

#include "generate/pace.hpp"
#include "generate/sampler.hpp"
#include "generate/speculative/budget.hpp"
#include "kv_cache/prefix_cache.hpp"

namespace kjit::models {

class Policy {
 public:
  struct Rules {
    int sequences;  // that run at once; the block manager's other slots are for saved states
    bool reuse_prefixes;
    bool always_draft;
  };

  Policy(const ModelConfig& config, const CacheLayout& layout, BlockManager& blocks, const Rules& rules,
         const Drafter* drafter = nullptr)
      : config_{config}, layout_{layout}, blocks_{blocks}, rules_{rules}, drafter_{drafter} {
    if (drafter != nullptr) budget.emplace(config, layout, *drafter, rules.always_draft);
  }

  // These three may not come between `open` and `close`.
  void add(const std::shared_ptr<Task>& task) { waiting_.emplace(task->number, task); }
  void remove(Task& task);

  /// A task that borrows a sequence, whose tokens are fed. It draws from the next row of the latest logits.
  void adopt(const std::shared_ptr<Task>& task);

  /// Plans a step, even while the draw of the one before is under way.
  StepPlan open();

  /// Leaves out the drafts that the drafter has since found too unlikely.
  void trim(StepPlan& step) const;

  /// A task that has taken so many tokens of a draw, from a row on.
  struct News {
    std::shared_ptr<Task> task;
    int row;
    int tokens;
  };

  /// That draw's verdicts, which must come before `close`.
  std::vector<News> accept(const Verdicts& verdicts);

  /// Once the step is queued. Its draw is then due, for `drawing`.
  void close(StepPlan& step);
  const Tasks& drawing() const { return drawing_; }

  bool is_idle() const { return waiting_.empty() && running_.empty() && drawing_.empty(); }
  SchedulerCounts counts() const;
  DraftCounts draft_counts() const { return draft_counts_; }
  const PrefixCache& prefixes() const { return prefixes_; }
  void forget_prefixes() { prefixes_.clear(); }

  /// Goes on from an earlier one's counts.
  void count_from(const SchedulerCounts& counts, const DraftCounts& drafts) {
    counts_ = counts;
    draft_counts_ = drafts;
  }

  bool drafts_are_due(const Task& task) const { return budget && budget->is_due(task, layout_.drafts); }
  std::optional<DraftBudget> budget;  // with a drafter

 private:
  using Queue = std::map<std::uint64_t, std::shared_ptr<Task>>;

  /// How many the step may have beyond one for each task that runs.
  int paced_tokens();

  /// Says whether each got on.
  bool continue_running();
  void admit_waiting();
  bool admit(const std::shared_ptr<Task>& task, PrefixCache::Match match);
  void reuse_part_of_page(const Task& task);

  /// Whether an older task is about to compute so many of this one's first tokens.
  bool is_being_computed(const Task& task, int length) const;

  void give(const std::shared_ptr<Task>& task, int count);
  void add_drafts();
  static DraftBudget::Load load_of(const std::vector<StepPlan::Part>& parts);
  StepPlan gather();
  void sort(std::vector<StepPlan::Part>& parts) const;

  /// Those that are due before the next pass, with the states that have moved to the host meanwhile.
  std::vector<SlotCopy>& slot_copies();

  /// Its first pages, as far as others hold them too.
  std::span<const int> shared_pages(const Task& task) const;

  /// How many drafts may follow a task's next token, wherever the drafts before that leave it.
  int room_for_drafts(const Task& task) const;

  /// How many tokens to feed next, of at most `most`, with at most so many rows of logits.
  int count_for(const Task& task, int most, int rows) const;

  /// The pages that a task will soon need, beyond those of its first `fed` tokens.
  static int claim(const Task& task, int fed);

  /// Likewise, those that it will probably need by its end.
  static int expected(const Task& task, int fed);

  int fed(const Task& task) const { return blocks_.length(*task.sequence); }
  static int slack(const Task& task) { return static_cast<int>(task.drafts.size()); }
  int missing_pages(const Task& task, int count) const {
    return blocks_.missing_pages(*task.sequence, slack(task) + count);
  }
  int free_pages() const { return blocks_.free_tokens() / page_tokens; }
  bool saves_states() const { return layout_.recurrent && rules_.reuse_prefixes; }

  /// So many of its first tokens are computed as any other task's would be.
  int shareable(const Task& task) const;
  int reusable(const Task& task) const;

  /// Takes so many more of its tokens as computed, and publishes the pages that they fill.
  void advance(const Task& task, int count);
  void release(Task& task);
  void preempt(std::shared_ptr<Task> task);

  const ModelConfig& config_;
  const CacheLayout& layout_;
  BlockManager& blocks_;
  const Rules rules_;
  const Drafter* drafter_;
  Pace pace_{config_, layout_.dtype};
  PrefixCache prefixes_{blocks_, layout_};
  Queue waiting_;
  Queue running_;
  Tasks drawing_;  // in the order of their rows
  std::vector<SlotCopy> copies_;
  SchedulerCounts counts_;
  DraftCounts draft_counts_;

  // Of the open step.
  std::vector<StepPlan::Part> parts_;
  int spare_tokens_ = 0;
  int spare_rows_ = 0;
  int needed_pages_ = 0;
  int claimed_pages_ = 0;
  int expected_pages_ = 0;
};

}  // namespace kjit::models
