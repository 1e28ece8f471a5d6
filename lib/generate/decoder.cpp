#include <kjit/models/decoder.hpp>

#include <fmt/format.h>

#include "core/fail.hpp"
#include "generate/decoder_state.hpp"
#include "model/sampling_options.hpp"
#include "model/tensor_parallel/ranks_state.hpp"
#include "ops/spec_checks.hpp"

namespace kjit {

using detail::DecoderState;

namespace {

Decoder load_decoder(const Compiler* compiler, const fs::path& folder, const DecoderOptions& options) {
  const models::Checkpoint checkpoint{folder};
  const auto settings = models::Settings::of_decoder(checkpoint.config(), options, compiler != nullptr);
  const auto compiling =
      compiler != nullptr ? settings.compile_ahead(*compiler, checkpoint.config()) : std::future<void>{};
  return Decoder{models::load_model(compiler, checkpoint, options.progress), options};
}

/// With ranks, each draws for itself, from the first one's seed.
std::shared_ptr<models::Task> task_for(const GenerateOptions& options, const models::ModelConfig& config) {
  Request request{.max_tokens = options.max_tokens,
                  .seed = options.seed,
                  .end_tokens = options.end_tokens,
                  .log_probs = options.log_probs,
                  .mask = options.mask,
                  .min_tokens = options.min_tokens,
                  .logit_bias = options.logit_bias};
  std::string all = fmt::format("{} {} {}", options.max_tokens, options.min_tokens,
                                fmt::join(options.end_tokens.value_or(config.end_tokens), ","));
  for (const auto& [token, bias] : options.logit_bias) all += fmt::format(" {}:{}", token, bias);
  models::for_each_sampling_option([&](const char* /*name*/, const char* /*help*/, const auto& from,
                                       auto& to) { all += fmt::format(" {}", to = from); },
                                   options, request);
  if (config.ranks) {
    state_of(*config.ranks).require_same({{"the settings of generate", all}});
    request.seed = state_of(*config.ranks).gather(models::Task{request, config}.draw.seed)[0];
  }
  return std::make_shared<models::Task>(std::move(request), config);
}

}  // namespace

void DecoderState::require_room(std::int64_t tokens) const {
  if (tokens <= cache.layout.max_context - position()) return;
  fail("the context is full: it holds {} tokens and has no room for {} more, since max_context is {}",
       position(), tokens, cache.layout.max_context);
}

void DecoderState::require_sound() const {
  if (lost) fail<Error>("the context was lost when no token was possible: reset the decoder");
  cache.runner.require_sound();
}

void DecoderState::settle() {
  ++changes;
  if (!task) return;
  loop.policy.remove(*std::exchange(task, {}));
  blocks.take_back(sequence, emitted);
}

void DecoderState::feed(std::span<const int> tokens, bool as_step) {
  cache.config.require_tokens(tokens);
  require_room(std::ssize(tokens));
  settle();
  loop.forward(std::array{Feed{sequence, tokens}},
               as_step && blocks.can_step(sequence) ? engine() : DecoderEngine::composed);
}

models::Pass DecoderState::open_step(const int& token) {
  cache.logits = cache.runner.buffers->begin_batch(1);
  models::Pass pass;
  blocks.open_piece(pass, sequence, 1).tokens = &token;
  cache.runner.buffers->prepare(pass);
  return pass;
}

Decoder Decoder::load(const Compiler& compiler, const fs::path& folder, const DecoderOptions& options) {
  return load_decoder(&compiler, folder, options);
}

Decoder Decoder::load_reference(const fs::path& folder, const DecoderOptions& options) {
  return load_decoder(nullptr, folder, options);
}

Decoder::Decoder(const Model& model, const DecoderOptions& options)
    : state_{std::make_unique<DecoderState>(model, options)} {
  use_engine(engine());
}

Decoder::Decoder(Decoder&& other) noexcept = default;
Decoder& Decoder::operator=(Decoder&& other) noexcept = default;
Decoder::~Decoder() = default;

DecoderState& Decoder::state() const {
  if (!state_) fail("this decoder has been moved from");
  return *state_;
}

void Decoder::prefill(std::span<const int> tokens) { state().feed(tokens, false); }
void Decoder::step(int token) { state().feed({&token, 1}, true); }

std::vector<float> Decoder::logits() const {
  if (position() == 0) fail("the context is empty, so there are no logits");
  std::vector<float> values = state().cache.host_logits();
  state().require_sound();
  return values;
}

std::vector<int> Decoder::generate(std::span<const int> prompt, const GenerateOptions& options) {
  std::shared_ptr<models::Task> task = task_for(options, state().cache.config);
  ops::require_not_negative("max_tokens", options.max_tokens);
  if (std::ssize(prompt) + options.max_tokens > max_context() - position())
    fail(
        "the context is full: max_context is {}, too few for the {} tokens that it holds, a prompt of {} and "
        "a max_tokens of {}",
        max_context(), position(), prompt.size(), options.max_tokens);
  prompt.empty() && position() > 0 ? state().settle() : prefill(prompt);
  return detail::generate(state(), std::move(task), options.on_token);
}

const std::vector<TokenLogProbs>& Decoder::log_probs() const { return state().log_probs; }

void Decoder::use_engine(DecoderEngine engine) {
  DecoderState& self = state();
  const bool wants_megakernel = engine == DecoderEngine::megakernel;
  models::require_possible(engine, self.cache.runner.gpu != nullptr);
  if (wants_megakernel && self.cache.layout.batch_invariant) fail("{}", models::invariance_needs_composed);
  self.settle();
  self.settings.cache.engine = engine;
  const bool serves =
      !wants_megakernel || self.loop.prepare_megakernel(self.settings.pass_sizes(self.cache.config));
  self.cache.usual_engine = serves ? engine : DecoderEngine::composed;
}

DecoderEngine Decoder::engine() const { return state().engine(); }

std::string Decoder::trace_step(int token) {
  DecoderState& self = state();
  if (engine() != DecoderEngine::megakernel)
    fail("a trace needs the megakernel, and the engine is {}", to_string(engine()));
  self.cache.config.require_tokens({&token, 1});
  self.require_room(1);
  self.require_sound();
  self.settle();
  if (!self.blocks.can_step(self.sequence))
    fail("this step cannot be traced: longrope has the context of {} tokens computed again", position());
  const models::Pass pass = self.open_step(token);
  std::string events = self.cache.runner.megakernel->trace(pass);
  if (self.loop.drafter) self.loop.drafter->follow(pass, false);
  self.require_sound();
  self.blocks.close_piece(self.sequence, {&token, 1});
  return events;
}

DraftCounts Decoder::draft_counts() const { return state().loop.policy.draft_counts(); }

void Decoder::reset() {
  DecoderState& self = state();
  self.settle();
  self.lost = false;
  if (self.loop.policy.budget) self.loop.policy.budget->forget();
  self.cache.runner.mend();
  if (models::Runner* own = self.loop.draft_runner()) own->mend();
  self.blocks.truncate(self.sequence, 0);
}

int Decoder::position() const { return state().position(); }
int Decoder::max_context() const { return state().cache.layout.max_context; }
int Decoder::vocabulary() const { return state().cache.config.vocabulary; }
const std::vector<int>& Decoder::end_tokens() const { return state().cache.config.end_tokens; }

}  // namespace kjit
