#include "generate/loop.hpp"

namespace kjit::models {
namespace {

/// Whoever lends a task its sequence may also ask for the logits.
bool is_one_greedy_draw(const StepPlan& step) {
  if (step.rows != 1 || step.parts.size() != 1) return false;
  const StepPlan::Part& part = step.parts[0];
  return part.draws && part.task->is_greedy() && !part.task->borrows_sequence;
}

}  // namespace

Loop::Loop(const Model& model, const Settings& settings, std::unique_ptr<Drafter> own_drafter)
    : drafter_weights{settings.trained && !settings.trained_weights
                          ? load_drafter(*settings.trained, state_of(model))
                          : settings.trained_weights},
      cache{model, settings.cache, settings.extras},
      drafter{own_drafter ? std::move(own_drafter) : drafter_for(settings)},
      policy{cache.config, cache.layout, cache.blocks, settings.rules, drafter.get()} {}

std::unique_ptr<Drafter> Loop::drafter_for(const Settings& settings) {
  if (cache.layout.drafts == 0) return {};
  if (settings.trained) return trained_drafter(settings.trained, drafter_weights, cache);
  return settings.draft_model ? model_drafter(*settings.draft_model, cache) : context_drafter();
}

bool Loop::prepare_megakernel(const std::vector<int>& sizes) {
  if (sizes.empty()) return false;
  if (Runner* own = draft_runner()) own->prepare_megakernel(sizes);
  return cache.runner.prepare_megakernel(sizes) || cache.runner.prepare_megakernel({1});
}

void Loop::adopt(const Tasks& tasks) {
  const ConstTensorView& logits =
      cache.require_logits(!std::ranges::all_of(tasks, [](const auto& task) { return task->is_greedy(); }));
  for (const std::shared_ptr<Task>& task : tasks) policy.adopt(task);
  sampler->start(logits, tasks);
}

/// A guess at the tokens that are under way costs a quarter of the accepted drafts, and waiting for those of
/// a few requests only microseconds.
bool Loop::drafts_from_latest_tokens() const {
  constexpr int few = 8;
  const auto drafts = [&](const auto& task) { return !task->drafts.empty() || policy.drafts_are_due(*task); };
  return drafter && drafter->reads_tokens && policy.drawing().size() <= few &&
         std::ranges::any_of(policy.drawing(), drafts);
}

void Loop::step() {
  if (sampler->needs_host() || drafts_from_latest_tokens()) collect();
  StepPlan step = policy.open();
  cache.logits = {};
  if (const Runner* own = draft_runner()) own->buffers->prepare({.copies = step.moves});
  if (drafter) drafter->run(step);
  policy.trim(step);
  if (is_one_greedy_draw(step)) step.passes.back().greedy = true;
  if (on_plan) on_plan(step);
  run_step(cache, step, drafter.get());
  const std::vector<Policy::News> news = receive();
  policy.close(step);
  sampler->start(cache.logits, policy.drawing(), [&] { announce(news); });
}

std::vector<Policy::News> Loop::receive() {
  const Verdicts verdicts = sampler->wait();
  cache.runner.require_sound();
  for (const std::shared_ptr<Task>& task : policy.drawing()) {
    for (int i = 0; i < task->scoring; ++i)
      task->prompt_scores.push_back(sampler->log_probs(task->scoring_row + i, *task->prompt_log_probs));
  }
  std::vector<Policy::News> all = policy.accept(verdicts);
  for (const auto& [task, row, tokens] : all) {
    for (int i = 0; task->log_probs && i < tokens; ++i)
      task->scores.push_back(sampler->log_probs(row + i, *task->log_probs));
  }
  return all;
}

void Loop::announce(const std::vector<Policy::News>& all) {
  for (const Policy::News& news : all) {
    if (news.task->has_ended() && !news.task->borrows_sequence) policy.remove(*news.task);
  }
  if (on_news) on_news(all);
}

void Loop::forward(std::span<const Feed> batch, std::optional<DecoderEngine> choice) {
  cache.forward(batch, choice, [&](const Pass& pass) {
    if (drafter) drafter->follow(pass, false);
  });
}

void run_step(detail::CacheState& cache, const StepPlan& step, Drafter* drafter) {
  const ConstTensorView logits = cache.runner.buffers->begin_batch(step.rows);
  cache.logits = {};
  cache.runner.buffers->prepare({.copies = step.moves});
  for (const Pass& pass : step.passes) {
    cache.runner.run(pass, cache.usual_engine);
    if (drafter != nullptr) drafter->follow(pass, true);
  }
  cache.logits = logits;
}

}  // namespace kjit::models
