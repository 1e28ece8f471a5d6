// The policy, over an engine that keeps hashes where a real one keeps keys and states. A wrong page, state or
// cut then gives wrong tokens.
#pragma once

#include "generate/policy.hpp"
#include "generate/settings.hpp"
#include "kernels_src/recurrent/sequences.h"
#include "kv_cache/shared_keys.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"

namespace kjit::test {

using models::page_tokens;
using models::Task;
using Hash = std::uint64_t;

inline Hash joined(Hash before, int token, int how) { return device::mixed(before + 4ULL * token + how + 1); }

/// With drafts, the simulated model has so few tokens, and a guess is often right.
inline constexpr int few_tokens = 3;

class GuessingDrafter final : public models::Drafter {
 public:
  void propose(const Task& task, int most, std::vector<int>& ids) const override {
    for (int i = static_cast<int>(task.number + task.length()) % (most + 1); i < most; ++i)
      ids.push_back(i % few_tokens);
  }
};

class Simulation {
 public:
  Simulation(const std::string& text, const SchedulerOptions& options)
      : config_{parse_config(text)}, settings_{config_, options, {}} {}

  std::shared_ptr<Task> submit(const Request& request) {
    auto task = std::make_shared<Task>(request, config_);
    task->number = ++submitted_;
    policy.add(task);
    return task;
  }

  void cancel(Task& task) {
    if (task.has_ended()) return;
    task.finish = Finish::cancelled;
    policy.remove(task);
  }

  /// As the loop does it.
  models::StepPlan step() {
    models::StepPlan step = policy.open();
    for (models::StepPlan::Part& part : step.parts) {  // as a drafter that has little confidence in some
      if (part.task->number % 3 == 0) part.chances.assign(part.drafts(), 0.01F);
    }
    policy.trim(step);
    std::vector<int> tokens(step.rows);
    int count = 0;
    for (const auto& [group, from, to, ahead] : step.moves) {
      const auto page = [&, &own = keys_[group]](int number) {
        return &own.at(std::size_t{page_tokens} * number);
      };
      std::copy_n(page(from), page_tokens, page(to));
      brought_back += from >= layout.groups[group].pages ? 1 : 0;
      evicted_late += to >= layout.groups[group].pages && !ahead && layout.groups[group].window == 0 ? 1 : 0;
    }
    for (const models::Pass& pass : step.passes) {
      for (const auto& [from, to] : pass.slot_copies) states_.at(to) = states_.at(from);
      for (const models::Piece& piece : pass.pieces) compute(piece, pass.reach, tokens);
      check_shared_keys(pass);
      count += pass.tokens;
      REQUIRE(pass.copies.empty());
    }
    REQUIRE((count <= layout.chunk && step.rows <= layout.rows));
    const auto news = policy.accept({report_, std::span{report_}.subspan(layout.rows)});
    policy.close(step);
    for (const auto& each : news) {
      if (each.task->has_ended()) policy.remove(*each.task);
    }
    std::ranges::copy(tokens, drawn_.begin());
    std::vector<device::SampledRow> rows(step.rows);
    for (const std::shared_ptr<Task>& task : policy.drawing()) {
      std::copy_n(tokens.begin() + task->scoring_row, task->scoring,
                  std::back_inserter(scored_[task->number]));
      if (!task->row) continue;
      for (int i = 0; i <= std::ssize(task->drafts); ++i)
        rows[*task->row + i] = {.draft = i < std::ssize(task->drafts) ? task->drafts[i] : -1,
                                .slot = task->first_snapshot + i};
      device::verify(rows.data(), *task->row, drawn_.data(), layout.rows, report_.data());
    }
    return step;
  }

  void finish() {
    while (!policy.is_idle()) step();
  }

  /// Whether its tokens are those that it would get alone.
  bool is_right(const Task& task) const {
    std::array<std::vector<Hash>, 2> keys{{{0}, {0}}};
    Hash state = 0;
    const bool is_scored = task.prompt_log_probs && !task.generated.empty();
    if (is_scored && std::ssize(scored_.at(task.number)) != task.prompt_size - 1) return false;
    for (int length = 1; length < std::ssize(task.tokens); ++length) {
      const int token = task.tokens[length - 1];
      for (const int reach : {0, 1}) keys.at(reach).push_back(joined(keys.at(reach).back(), token, reach));
      state = joined(state, token,
                     length <= device::chunked_tokens(task.prompt_size, true) && layout.batch_invariant);
      const auto& own = keys.at(static_cast<int>(config_.reach_of(std::max(length, task.prompt_size))));
      if (length < task.prompt_size && !is_scored) continue;
      if ((length < task.prompt_size ? scored_.at(task.number)[length - 1] : task.tokens[length]) !=
          token_after(length, state, [&](int /*group*/, int position) { return own[position + 1]; }))
        return false;
    }
    return true;
  }

  std::int64_t spared_pages = 0;
  int brought_back = 0;
  int evicted_late = 0;

 private:
  /// It shares keys however few they are.
  models::CacheLayout eager_layout() const {
    models::CacheLayout own{config_, settings_.cache, settings_.extras};
    own.least_spared_pages = std::min(own.least_spared_pages, 1);
    return own;
  }

  void check_shared_keys(const models::Pass& pass) {
    int end = 0;
    for (const models::SharedKeys& run : pass.shared) {
      REQUIRE(std::exchange(end, run.first + run.count) <= run.first);
      const auto pages = [&](const models::Piece& piece) {
        return std::span{piece.tables[layout.group_of(0)].pages}.first(run.pages);
      };
      for (const models::Piece& piece : std::span{pass.pieces}.subspan(run.first, run.count)) {
        REQUIRE(piece.position >= run.pages * page_tokens);
        REQUIRE(std::ranges::equal(pages(piece), pages(pass.pieces[run.first])));
      }
      spared_pages += run.spared_pages();
    }
    REQUIRE(end <= models::sharing_pieces(pass, layout));
  }

  int token_after(int length, Hash state, const auto& key_at) const {
    Hash sum = layout.recurrent ? state : 0;
    for (int group = 0; group < std::ssize(layout.groups); ++group) {
      const int window = layout.groups[group].window;
      const int first = window == 0 ? 0 : std::max(length - window, 0);
      sum += key_at(group, first);
      for (int position = length - 1; position > first; position -= page_tokens / 2)
        sum += key_at(group, position);
    }
    return static_cast<int>(device::mixed(sum) % (layout.drafts > 0 ? few_tokens : config_.vocabulary));
  }

  void compute(const models::Piece& piece, models::Reach reach, std::vector<int>& next) {
    const auto key_at = [&](int group, int position) -> Hash& {
      const int page = piece.tables[group].pages.at(position / page_tokens);
      if (page >= layout.groups[group].pages) FAIL("a page is still on the host");
      return keys_[group][page * page_tokens + position % page_tokens];
    };
    const auto resolved = [&](int id) { return device::resolved(id, drawn_.data()); };
    Hash state = piece.position == 0 ? 0 : states_[resolved(piece.slot)];
    for (int i = 0, position = piece.position + resolved(piece.shift); i < piece.count; ++i, ++position) {
      const int token = resolved(piece.tokens[i]);
      state = joined(state, token, i < device::chunked_tokens(piece.count, true) && layout.batch_invariant);
      for (int group = 0; group < std::ssize(layout.groups); ++group)
        key_at(group, position) =
            joined(position == 0 ? 0 : key_at(group, position - 1), token, static_cast<int>(reach));
      if (const auto slot = piece.slot_after(i)) states_.at(*slot) = state;
      if (const int row = i - (piece.count - piece.wanted); row >= 0)
        next.at(piece.first_row + row) = token_after(position + 1, state, key_at);
    }
  }

  const models::ModelConfig config_;
  const models::Settings settings_;
  const GuessingDrafter drafter_;

 public:
  const models::CacheLayout layout = eager_layout();
  models::BlockManager blocks{config_, layout};
  models::Policy policy{config_, layout, blocks, settings_.rules, &drafter_};

 private:
  std::vector<std::vector<Hash>> keys_{
      layout.groups.size(),
      std::vector<Hash>(static_cast<std::size_t>(layout.tokens*(1 + settings_.extras.host_share)))};
  std::vector<Hash> states_ = std::vector<Hash>(layout.slots() + layout.host_slots);
  std::vector<int> drawn_ = std::vector<int>(static_cast<std::size_t>(device::Drawn::count) * layout.rows);
  std::vector<int> report_ = drawn_;
  std::map<std::uint64_t, std::vector<int>> scored_;  // what each task's scoring rows held, by its number
  std::uint64_t submitted_ = 0;
};

}  // namespace kjit::test
