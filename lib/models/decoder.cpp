#include <kjit/models/decoder.hpp>

#include <algorithm>

#include "core/fail.hpp"
#include "models/engine.hpp"

namespace kjit {

struct detail::DecoderState {
  DecoderState(const models::Checkpoint& checkpoint, const DecoderOptions& options)
      : config{checkpoint.config()} {
    capacity.context = options.max_context.value_or(std::min(config.max_positions, 8192));
    ops::require_range("max_context", capacity.context, 1, config.max_positions,
                       "the model's max_position_embeddings");
    ops::require_range("chunk", options.chunk, 1, ops::max_tokens);
    capacity.chunk = std::min(options.chunk, capacity.context);
  }

  void require_room(std::int64_t tokens) const {
    if (tokens <= capacity.context - position) return;
    fail("the context is full: it holds {} tokens and has no room for {} more, since max_context is {}",
         position, tokens, capacity.context);
  }

  models::ModelConfig config;
  models::Capacity capacity{};
  std::unique_ptr<models::Engine> engine;
  int position = 0;
};

Decoder Decoder::load(const Compiler& compiler, const fs::path& folder, const DecoderOptions& options) {
  const models::Checkpoint checkpoint{folder};
  auto state = std::make_unique<detail::DecoderState>(checkpoint, options);
  state->engine = models::composed_engine(compiler, checkpoint, state->capacity);
  return Decoder{std::move(state)};
}

Decoder Decoder::load_reference(const fs::path& folder, const DecoderOptions& options) {
  const models::Checkpoint checkpoint{folder};
  auto state = std::make_unique<detail::DecoderState>(checkpoint, options);
  state->engine = models::reference_engine(checkpoint);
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
    self.engine->prefill(tokens.first(count), self.position, count == std::ssize(tokens));
    self.position += count;
    tokens = tokens.subspan(count);
  }
}

void Decoder::step(int token) {
  detail::DecoderState& self = state();
  self.config.require_tokens({&token, 1});
  self.require_room(1);
  self.engine->step(token, self.position);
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
  self.require_room(std::ssize(prompt) + options.max_tokens);
  if (!prompt.empty() || self.position == 0) prefill(prompt);

  const std::vector<int>& ends = options.end_tokens ? *options.end_tokens : end_tokens();
  std::vector<int> tokens;
  while (std::ssize(tokens) < options.max_tokens) {
    self.require_room(1);  // `on_token` may have used some
    const int token = tokens.emplace_back(self.engine->draw_and_step(draw, self.position));
    ++self.position;
    if ((options.on_token && !options.on_token(token)) || std::ranges::find(ends, token) != ends.end()) break;
  }
  return tokens;
}

void Decoder::reset() {
  state().engine->reset();
  state().position = 0;
}

int Decoder::position() const { return state().position; }
int Decoder::max_context() const { return state().capacity.context; }
int Decoder::vocabulary() const { return state().config.vocabulary; }
const std::vector<int>& Decoder::end_tokens() const { return state().config.end_tokens; }

}  // namespace kjit
