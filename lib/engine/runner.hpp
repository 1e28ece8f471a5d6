#pragma once

#include <set>

#include "engine/engine_check.hpp"
#include "engine/megakernel/engine.hpp"
#include "engine/reference/engine.hpp"
#include "model/drafters/drafter_checkpoint.hpp"

namespace kjit::detail {

/// It has one of the two kinds of weights. A trained drafter has only its source, since it is loaded for each
/// target.
struct ModelState {
  models::ModelConfig config;
  std::optional<models::DeviceWeights> on_gpu{};
  models::HostWeights on_cpu{};
  std::optional<models::DrafterSource> drafter{};
  std::shared_ptr<void> runners = std::make_shared<char>();  // each has a share, so that they can be counted
  std::shared_ptr<models::EngineChecks> checks = std::make_shared<models::EngineChecks>();
};

}  // namespace kjit::detail

namespace kjit::models {

/// The opposite of `to_string`, in any letter case.
DecoderEngine parse_engine(std::string_view name);

/// Throws unless a model on the GPU, or one on the CPU, can have that engine.
void require_possible(DecoderEngine engine, bool on_gpu);

/// A model's buffers and engines, and the choice of one for each pass.
class Runner {
 public:
  /// What a stage of a drafter shares with other runners, which must outlive it.
  struct Links {
    const ModelConfig* config;  // in place of its model's own
    const Runner* source;       // its stream and its draws, and the hidden states that it reads
    const Runner* owner;        // its pages
  };

  Runner(std::shared_ptr<const detail::ModelState> its_model, const CacheLayout& layout, int its_max_blocks,
         const Links& links = {});

  /// After the buffers' `begin_batch`. `choice` is as in CacheOptions.
  void run(const Pass& pass, std::optional<DecoderEngine> choice);

  /// Compiles it for passes of these sizes together, and says whether it serves them all.
  bool prepare_megakernel(const std::vector<int>& sizes);

  /// Throws if a pass is known to have gone wrong.
  void require_sound() const;
  void mend() const {
    if (megakernel) megakernel->mend();
  }

  /// Waits for rows of logits, and gives them end to end.
  std::vector<float> to_host(const ConstTensorView& logits) const;

  const std::shared_ptr<const detail::ModelState> model;
  const ModelConfig& config;
  const int max_blocks;
  std::shared_ptr<Buffers> buffers;
  DeviceBuffers* gpu = nullptr;                  // the same, unless it is the reference
  std::unique_ptr<MegakernelEngine> megakernel;  // once it has been asked for
  DecoderEngine latest_engine = DecoderEngine::reference;
  std::string_view remedy = "make a new cache";  // for a pass that has gone wrong
  bool trusts_megakernel = false;                // or else each of its kernels is first checked

 private:
  Engine& engine_for(const Pass& pass, std::optional<DecoderEngine> choice);

  /// If it does not, this logs why, once.
  bool megakernel_serves(int tokens, Reach reach);

  std::shared_ptr<Engine> usual_;  // the composed engine or the reference, which take any pass
  std::set<std::string> refusals_;
  std::shared_ptr<void> counted_ = model->runners;
};

}  // namespace kjit::models
