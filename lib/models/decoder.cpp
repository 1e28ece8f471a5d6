#include <kjit/models/decoder.hpp>

#include <algorithm>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/log.hpp"
#include "models/megakernel_engine.hpp"

namespace kjit {

struct detail::DecoderState {
  DecoderState(const models::Checkpoint& checkpoint, const DecoderOptions& options)
      : config{checkpoint.config()}, max_blocks{options.max_blocks.value_or(INT32_MAX)} {
    capacity.context = options.max_context.value_or(std::min(config.max_positions, 8192));
    ops::require_range("max_context", capacity.context, 1, config.max_positions,
                       "the model's max_position_embeddings");
    ops::require_range("chunk", options.chunk, 1, ops::max_tokens);
    capacity.chunk = std::min(options.chunk, capacity.context);
    ops::require_range("max_blocks", max_blocks, 1, INT32_MAX);
    checkpoint.warn_of_unused();
  }

  void require_room(std::int64_t tokens) const {
    if (tokens <= capacity.context - position) return;
    fail("the context is full: it holds {} tokens and has no room for {} more, since max_context is {}",
         position, tokens, capacity.context);
  }

  void require_room(std::int64_t prompt, int max_tokens) const {
    if (prompt + max_tokens <= capacity.context - position) return;
    fail(
        "the context is full: max_context is {}, too few for the {} tokens that it holds, a prompt of {} and "
        "a max_tokens of {}",
        capacity.context, position, prompt, max_tokens);
  }

  void try_to_add_megakernel() {
    const auto explain = [](const Error& error) {
      log::warn("the composed engine takes the megakernel's place: {}", error.what());
    };
    try {
      megakernel = std::make_unique<models::MegakernelEngine>(*compiler, *composed, max_blocks);
    } catch (const Unavailable& error) {
      explain(error);
    } catch (const CompileError& error) {
      explain(error);
    }
  }

  /// The engine in use, for a call that changes something.
  models::Engine& change() {
    ++changes;
    return *engine;
  }

  models::ModelConfig config;
  int max_blocks;
  models::Capacity capacity{};
  std::optional<Compiler> compiler;

  std::unique_ptr<models::Engine> reference;
  std::unique_ptr<models::DeviceEngine> composed;
  std::unique_ptr<models::MegakernelEngine> megakernel;
  models::Engine* engine = nullptr;

  int position = 0;
  std::uint64_t changes = 0;
};

namespace {

void require_possible(DecoderEngine engine, bool on_gpu) {
  if (on_gpu ? engine == DecoderEngine::composed || engine == DecoderEngine::megakernel
             : engine == DecoderEngine::reference)
    return;
  fail("engine: a decoder on the {}, got {}",
       on_gpu ? "GPU has composed and megakernel" : "CPU has reference alone", to_string(engine));
}

}  // namespace

Decoder Decoder::load(const Compiler& compiler, const fs::path& folder, const DecoderOptions& options) {
  const models::Checkpoint checkpoint{folder};
  auto state = std::make_unique<detail::DecoderState>(checkpoint, options);
  // The megakernel has been the faster at every shape that was timed.
  const DecoderEngine engine = options.engine.value_or(DecoderEngine::megakernel);
  require_possible(engine, true);
  state->compiler = compiler;
  std::future<void> compiling;
  if (engine == DecoderEngine::megakernel)
    compiling = models::MegakernelEngine::compile_ahead(compiler, state->config, state->max_blocks);
  state->composed = models::composed_engine(compiler, checkpoint, state->capacity);
  Decoder decoder{std::move(state)};
  decoder.use_engine(engine);
  return decoder;
}

Decoder Decoder::load_reference(const fs::path& folder, const DecoderOptions& options) {
  const models::Checkpoint checkpoint{folder};
  auto state = std::make_unique<detail::DecoderState>(checkpoint, options);
  require_possible(options.engine.value_or(DecoderEngine::reference), false);
  state->reference = models::reference_engine(checkpoint);
  state->engine = state->reference.get();
  return Decoder{std::move(state)};
}

Decoder::Decoder(std::unique_ptr<detail::DecoderState> state) : state_{std::move(state)} {}
Decoder::Decoder(Decoder&& other) noexcept = default;
Decoder& Decoder::operator=(Decoder&& other) noexcept = default;
Decoder::~Decoder() = default;

detail::DecoderState& Decoder::state() const {
  if (!state_) fail("this decoder has been moved from");
  return *state_;
}

void Decoder::prefill(std::span<const int> tokens) {
  detail::DecoderState& self = state();
  self.config.require_tokens(tokens);
  self.require_room(std::ssize(tokens));
  while (!tokens.empty()) {
    const auto count = static_cast<int>(std::min<std::size_t>(self.capacity.chunk, tokens.size()));
    self.change().prefill(tokens.first(count), self.position, count == std::ssize(tokens));
    self.position += count;
    tokens = tokens.subspan(count);
  }
}

void Decoder::step(int token) {
  detail::DecoderState& self = state();
  self.config.require_tokens({&token, 1});
  self.require_room(1);
  self.change().step(token, self.position);
  ++self.position;
}

std::vector<float> Decoder::logits() const {
  if (position() == 0) fail("the context is empty, so there are no logits");
  return state().engine->logits();
}

std::vector<int> Decoder::generate(std::span<const int> prompt, const GenerateOptions& options) {
  detail::DecoderState& self = state();
  const ops::Draw draw{options.temperature, options.top_k, options.top_p, options.seed};
  ops::require_not_negative("max_tokens", options.max_tokens);
  self.require_room(std::ssize(prompt), options.max_tokens);
  if (!prompt.empty() || self.position == 0) prefill(prompt);

  const std::vector<int>& ends = options.end_tokens ? *options.end_tokens : end_tokens();
  std::vector<int> tokens;
  bool going = true;
  // `on_token` may itself use the decoder, and then a new run must start from what it left.
  const auto hear = [&](int token) {
    tokens.push_back(token);
    ++self.position;
    const std::uint64_t changes = self.changes;
    going = (!options.on_token || options.on_token(token)) && std::ranges::find(ends, token) == ends.end();
    return going && self.changes == changes;
  };
  while (going && std::ssize(tokens) < options.max_tokens) {
    check_interrupt();
    if (self.position == 0) fail("on_token emptied the context, so there is nothing to go on from");
    self.require_room(1);
    const int most =
        std::min(options.max_tokens - static_cast<int>(tokens.size()), max_context() - self.position);
    self.change().draw_and_step({draw, most, ends, hear, options.on_token != nullptr}, self.position);
  }
  return tokens;
}

void Decoder::use_engine(DecoderEngine engine) {
  detail::DecoderState& self = state();
  require_possible(engine, self.composed != nullptr);
  if (engine == DecoderEngine::reference) return;
  if (engine == DecoderEngine::megakernel && !self.megakernel) self.try_to_add_megakernel();
  ++self.changes;
  self.engine = self.composed.get();
  if (engine == DecoderEngine::megakernel && self.megakernel) self.engine = self.megakernel.get();
}

DecoderEngine Decoder::engine() const {
  const detail::DecoderState& self = state();
  if (self.reference) return DecoderEngine::reference;
  return self.engine == self.composed.get() ? DecoderEngine::composed : DecoderEngine::megakernel;
}

std::string Decoder::trace_step(int token) {
  detail::DecoderState& self = state();
  if (engine() != DecoderEngine::megakernel)
    fail("a trace needs the megakernel, and the engine is {}", to_string(engine()));
  self.config.require_tokens({&token, 1});
  self.require_room(1);
  ++self.changes;
  std::string trace = self.megakernel->trace_step(token, self.position);
  ++self.position;
  return trace;
}

void Decoder::reset() {
  state().change().reset();
  state().position = 0;
}

int Decoder::position() const { return state().position; }
int Decoder::max_context() const { return state().capacity.context; }
int Decoder::vocabulary() const { return state().config.vocabulary; }
const std::vector<int>& Decoder::end_tokens() const { return state().config.end_tokens; }

}  // namespace kjit
