#include <kjit/models/decoder.hpp>

#include <fmt/format.h>

#include <algorithm>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/log.hpp"
#include "models/drafts/speculation.hpp"
#include "models/ranks/ranks_state.hpp"

namespace kjit {
namespace {

Decoder load_decoder(const Compiler* compiler, const fs::path& folder, const DecoderOptions& options) {
  const models::Checkpoint checkpoint{folder};
  const models::DecoderSettings settings{checkpoint.config(), options, compiler != nullptr};
  std::future<void> compiling;
  if (settings.engine == DecoderEngine::megakernel)
    compiling = models::MegakernelEngine::compile_ahead(*compiler, checkpoint.config(),
                                                        {checkpoint.config(), settings.cache},
                                                        *settings.cache.max_blocks, settings.pass_sizes());
  return Decoder{models::load_model(compiler, checkpoint, options.progress), options};
}

/// Every rank draws for itself, with the first one's seed.
std::int64_t agreed_seed(const Ranks& ranks, const GenerateOptions& how) {
  state_of(ranks).require_same({{"the settings of generate",
                                 fmt::format("{} {} {} {} {} {}", how.max_tokens, how.temperature, how.top_k,
                                             how.top_p, how.end_tokens.has_value(),
                                             fmt::join(how.end_tokens.value_or(std::vector<int>{}), ","))}});
  return state_of(ranks).gather(how.seed)[0];
}

void warn_of_idle_drafts(const detail::DecoderState& self) {
  if (self.speculation && !self.checks_drafts)
    log::warn("no drafts will be checked: that needs the megakernel, for passes of {} tokens",
              self.settings.drafts + 1);
}

}  // namespace

Decoder Decoder::load(const Compiler& compiler, const fs::path& folder, const DecoderOptions& options) {
  return load_decoder(&compiler, folder, options);
}

Decoder Decoder::load_reference(const fs::path& folder, const DecoderOptions& options) {
  return load_decoder(nullptr, folder, options);
}

Decoder::Decoder(const Model& model, const DecoderOptions& options) {
  const models::DecoderSettings settings{state_of(model).config, options, state_of(model).on_gpu.has_value()};
  state_ = std::make_unique<detail::DecoderState>(model, settings);
  if (settings.drafts > 0)
    state_->speculation = std::make_unique<models::Speculation>(*state_, options.draft_model);
  warn_of_idle_drafts(*state_);
}

Decoder::Decoder(Decoder&& other) noexcept = default;
Decoder& Decoder::operator=(Decoder&& other) noexcept = default;
Decoder::~Decoder() = default;

detail::DecoderState& Decoder::state() const {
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
  detail::DecoderState& self = state();
  const ops::Draw draw{options.temperature, options.top_k, options.top_p,
                       self.config.ranks ? agreed_seed(*self.config.ranks, options) : options.seed};
  ops::require_not_negative("max_tokens", options.max_tokens);
  self.require_room(std::ssize(prompt), options.max_tokens);
  if (!prompt.empty() || position() == 0) prefill(prompt);

  const std::vector<int>& ends = options.end_tokens ? *options.end_tokens : end_tokens();
  std::vector<int> tokens;
  bool going = true;
  models::Speculation* const speculation = self.speculation.get();
  // `on_token` may itself use the decoder, and then a new run must start from what it left.
  const auto hear = [&](int token) {
    tokens.push_back(token);
    if (speculation != nullptr) speculation->count_token();
    const std::uint64_t changes = self.changes;
    going = (!options.on_token || options.on_token(token)) && std::ranges::find(ends, token) == ends.end();
    return going && self.changes == changes;
  };
  const auto drafts_are_due = [&] { return speculation != nullptr && speculation->is_due(); };
  const auto hear_until_drafts = [&](int token) { return hear(token) && !drafts_are_due(); };

  std::optional<int> next;
  while (going && std::ssize(tokens) < options.max_tokens) {
    check_interrupt();
    if (position() == 0) fail("on_token emptied the context, so there is nothing to go on from");
    self.require_room(1);
    const int most =
        std::min(options.max_tokens - static_cast<int>(tokens.size()), max_context() - position());
    if (drafts_are_due()) {
      next = speculation->advance(next, draw, {most, ends, hear, true});
    } else {
      next.reset();
      self.draw_and_step(draw, {most, ends, hear_until_drafts, options.on_token || speculation != nullptr});
    }
  }
  return tokens;
}

void Decoder::use_engine(DecoderEngine engine) {
  state().use_engine(engine);
  warn_of_idle_drafts(state());
}

DecoderEngine Decoder::engine() const { return state().engine; }

std::string Decoder::trace_step(int token) {
  if (engine() != DecoderEngine::megakernel)
    fail("a trace needs the megakernel, and the engine is {}", to_string(engine()));
  return state().trace(token);
}

DraftCounts Decoder::draft_counts() const {
  return state().speculation ? state().speculation->counts : DraftCounts{};
}

void Decoder::reset() { state().reset(); }

int Decoder::position() const { return state().position(); }
int Decoder::max_context() const { return state().cache.layout.max_context; }
int Decoder::vocabulary() const { return state().config.vocabulary; }
const std::vector<int>& Decoder::end_tokens() const { return state().config.end_tokens; }

}  // namespace kjit
