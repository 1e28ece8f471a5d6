#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "engine/composed/plan.hpp"
#include "engine/model_state.hpp"
#include "model/tensor_parallel/split.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit {
namespace {

/// The ops come first, so that a shape that they cannot serve is refused before any weight is read.
std::shared_ptr<detail::ModelState> allocate_on_gpu(const Compiler& compiler,
                                                    const models::ModelConfig& given,
                                                    const models::WeightForms& forms) {
  auto state = std::make_shared<detail::ModelState>();
  const models::ModelConfig& config = state->config = forms.applied_to(given, compiler.arch());
  const auto compiling =
      std::async(std::launch::async, [&] { compiler.compile_all(programs_for_forms(config)); });
  models::ComposedPlan plan{config, compiler.arch(), DType::bf16, 1};
  plan.compile(compiler);
  if (!plan.unrounded.empty())
    log::warn(
        "the checkpoint rounds the inputs of {} in a way that this GPU's op does not, so such inputs stay in "
        "bf16",
        quote(plan.unrounded));
  std::vector<models::Weight> weights = config.weights();
  if (config.head.screen) weights.push_back(config.head.screen);
  state->on_gpu.emplace(compiler, weights);
  return state;
}

Model load_folder(const Compiler* compiler, const fs::path& folder, const LoadProgress& progress) {
  const auto state = std::make_shared<detail::ModelState>();
  state->drafter = models::open_drafter(folder);
  return state->drafter ? detail::Access::make<Model>(state)
                        : models::load_model(compiler, models::Checkpoint{folder}, progress);
}

}  // namespace

Model models::load_model(const Compiler* compiler, const Checkpoint& checkpoint, const LoadProgress& progress,
                         const WeightForms& forms) {
  if (!checkpoint.config().ranks) checkpoint.warn_of_unused(checkpoint.config());
  if (compiler == nullptr) {
    const auto state = std::make_shared<detail::ModelState>();
    state->config = checkpoint.config();
    state->on_cpu = read_host_weights(checkpoint, progress);
    return detail::Access::make<Model>(state);
  }
  // A bundle is built from the config alone.
  const bool may_choose = state_of(*compiler).store.may_compile();
  const auto state = allocate_on_gpu(*compiler, checkpoint.config(),
                                     may_choose ? forms.suited_to(checkpoint, compiler->arch()) : forms);
  state->on_gpu->read(checkpoint, progress);
  return detail::Access::make<Model>(state);
}

Model models::load_share(const Compiler* compiler, const fs::path& folder, const Ranks& ranks,
                         const LoadProgress& progress) {
  Checkpoint checkpoint = open_together(folder, ranks, compiler != nullptr);
  checkpoint.keep_share(ranks);
  return load_model(compiler, checkpoint, progress);
}

Model models::random_model(const Compiler& compiler, const ModelConfig& config, const WeightForms& forms) {
  const auto state = allocate_on_gpu(compiler, config, forms);
  state->on_gpu->randomize();
  return detail::Access::make<Model>(state);
}

std::shared_ptr<const detail::ModelState> models::load_drafter(const DrafterCheckpoint& checkpoint,
                                                               const detail::ModelState& target) {
  const auto state = std::make_shared<detail::ModelState>();
  const std::vector<Weight> weights = checkpoint.config.weights();
  if (checkpoint.tensors) checkpoint.tensors->warn_of_unused(checkpoint.config.draft);
  if (target.on_gpu) {
    DeviceWeights& own = state->on_gpu.emplace(target.on_gpu->compiler, weights, &*target.on_gpu);
    checkpoint.tensors ? own.read(*checkpoint.tensors, {}) : own.randomize();
    return state;
  }
  for (const Weight& weight : weights) {
    const auto lent = target.on_cpu.find(weight->origin ? weight->origin : weight);
    state->on_cpu[weight] =
        lent != target.on_cpu.end() ? lent->second : checkpoint.tensors->read_floats(*weight);
  }
  return state;
}

const models::ModelConfig& models::config_of(const Model& model) {
  if (state_of(model).drafter)
    fail("this is a drafter: give it as the draft_model of the model that it was made for");
  return state_of(model).config;
}

Model Model::load(const Compiler& compiler, const fs::path& folder, const LoadProgress& progress) {
  return load_folder(&compiler, folder, progress);
}

Model Model::load_reference(const fs::path& folder, const LoadProgress& progress) {
  return load_folder(nullptr, folder, progress);
}

Model Model::load(const Compiler& compiler, const fs::path& folder, const Ranks& ranks,
                  const LoadProgress& progress) {
  return models::load_share(&compiler, folder, ranks, progress);
}

Model Model::load_reference(const fs::path& folder, const Ranks& ranks, const LoadProgress& progress) {
  return models::load_share(nullptr, folder, ranks, progress);
}

ConstTensorView Model::forward(Cache& cache, std::span<const Feed> batch) const {
  detail::CacheState& state = models::cache_state(cache);
  if (state.runner.model != state_) fail("the cache was made for another model");
  return state.forward(batch, state.usual_engine);
}

int Model::vocabulary() const { return state_->config.vocabulary; }
int Model::max_context() const { return state_->config.max_positions; }
const std::vector<int>& Model::end_tokens() const { return state_->config.end_tokens; }

}  // namespace kjit
