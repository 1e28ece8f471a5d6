// For the tests. A miswired drafter changes no output, so they hold its logits to an oracle's.

#include <bit>

#include "fields.hpp"
#include "generate/loop.hpp"

namespace kjit::python {
namespace {

/// One request's drafts in one step.
struct Cycle {
  std::vector<int> drafts;
  std::vector<std::vector<float>> logits;
  std::vector<float> chances;
};

/// Runs waves of requests. For each cycle it gives the context, the tokens of that which the cache had, and
/// the above.
nb::list trace_drafts(const Model& model, const SchedulerOptions& options,
                      const std::vector<std::vector<Request>>& waves) {
  models::Loop loop{model, models::Settings::of(state_of(model), options)};
  std::map<const models::Task*, Cycle> cycles;
  loop.drafter->on_draw = [&](std::span<const models::Task* const> tasks, const ConstTensorView& logits,
                              const ConstTensorView& tokens) {
    const std::vector<float> values = loop.cache.runner.to_host(logits);
    const std::vector<float> ids =
        loop.cache.runner.to_host({tokens.data, DType::f32, tokens.device, {1, tasks.size()}});
    for (std::int64_t i = 0; i < std::ssize(tasks); ++i) {
      cycles[tasks[i]].drafts.push_back(std::bit_cast<int>(ids[i]));
      cycles[tasks[i]].logits.emplace_back(values.begin() + i * logits.shape[1],
                                           values.begin() + (i + 1) * logits.shape[1]);
    }
  };
  loop.on_plan = [&](const models::StepPlan& step) {
    for (const models::StepPlan::Part& part : step.parts) {
      if (part.drafts() > 0) cycles[part.task.get()].chances = part.chances;
    }
  };
  nb::list all;
  models::Tasks tasks;
  for (const std::vector<Request>& wave : waves) {
    for (const Request& request : wave) {
      tasks.push_back(std::make_shared<models::Task>(request, loop.cache.config));
      tasks.back()->number = tasks.size();
      loop.policy.add(tasks.back());
    }
    for (; !loop.policy.is_idle(); cycles.clear()) {
      loop.step();
      for (const auto& [task, cycle] : cycles) {
        if (!task->has_ended())
          all.append(
              nb::make_tuple(task->tokens, task->cached_tokens, cycle.drafts, cycle.logits, cycle.chances));
      }
    }
  }
  return all;
}

}  // namespace

void bind_drafts(nb::module_& module) { module.def("trace_drafts", trace_drafts); }

}  // namespace kjit::python
