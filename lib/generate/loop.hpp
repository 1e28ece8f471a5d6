// The generation loop. It queues each step before it waits for the draw of the one before, so the GPU always
// has work. A step's own draw is queued only after that, since masks and penalties need the tokens before it.
#pragma once

#include "generate/policy.hpp"
#include "generate/settings.hpp"

namespace kjit::models {

class Loop {
 public:
  /// With no `drafter`, the settings choose one.
  Loop(const Model& model, const Settings& settings, std::unique_ptr<Drafter> own_drafter = {});

  /// Compiles the megakernel for passes of these sizes, and says whether it takes a lone token.
  bool prepare_megakernel(const std::vector<int>& sizes);

  /// Goes on with tasks whose sequences are fed. They have the rows of the cache's logits.
  void adopt(const Tasks& tasks);

  void step();

  /// Waits for the draw that is under way, which `step` would first plan past.
  void collect() { announce(receive()); }

  /// As the cache's, with any drafter.
  void forward(std::span<const Feed> batch, std::optional<DecoderEngine> choice);

  Runner* draft_runner() const { return drafter ? drafter->runner : nullptr; }

  std::function<void(StepPlan&)> on_plan;
  std::function<void(const std::vector<Policy::News>&)> on_news;  // after any that have ended are removed

  const std::shared_ptr<const detail::ModelState>
      drafter_weights;  // first, while there is room to round them
  detail::CacheState cache;
  const std::unique_ptr<Drafter> drafter;
  const std::unique_ptr<BatchSampler> sampler =
      BatchSampler::of(cache.runner, cache.layout, cache.config.vocabulary);
  Policy policy;

 private:
  std::unique_ptr<Drafter> drafter_for(const Settings& settings);
  bool drafts_from_latest_tokens() const;
  std::vector<Policy::News> receive();
  void announce(const std::vector<Policy::News>& all);
};

/// Queues a step, on any rank, and leaves its logits in the cache.
void run_step(detail::CacheState& cache, const StepPlan& step, Drafter* drafter = nullptr);

/// The first rank plans the steps, and sends each to the others. They run them until it sends none.
void send_step(const Ranks& ranks, StepPlan* step);
void follow_steps(detail::CacheState& cache);

}  // namespace kjit::models
