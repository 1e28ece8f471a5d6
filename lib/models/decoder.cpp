#include <kjit/models/decoder.hpp>

#include <algorithm>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/log.hpp"
#include "models/engines/drawer.hpp"
#include "models/engines/megakernel_engine.hpp"
#include "models/model_state.hpp"

namespace kjit {
namespace {

void require_possible(DecoderEngine engine, bool on_gpu) {
  if (on_gpu ? engine == DecoderEngine::composed || engine == DecoderEngine::megakernel
             : engine == DecoderEngine::reference)
    return;
  fail("engine: a decoder on the {}, got {}",
       on_gpu ? "GPU has composed and megakernel" : "CPU has reference alone", to_string(engine));
}

/// The megakernel has been the faster at every shape that was timed.
DecoderEngine usual_engine(const models::ModelConfig& config) {
  return config.is_packed() ? DecoderEngine::composed : DecoderEngine::megakernel;
}

/// A DecoderOptions, checked and filled in.
struct Settings {
  Settings(const models::ModelConfig& config, const DecoderOptions& options, bool on_gpu)
      : cache{.sequences = 1, .max_context = options.max_context, .chunk = options.chunk},
        max_context{models::CacheLayout{config, cache}.max_context},
        max_blocks{options.max_blocks.value_or(INT32_MAX)},
        engine{options.engine.value_or(on_gpu ? usual_engine(config) : DecoderEngine::reference)} {
    ops::require_range("max_blocks", max_blocks, 1, INT32_MAX);
    require_possible(engine, on_gpu);
  }

  CacheOptions cache;
  int max_context;
  int max_blocks;
  DecoderEngine engine;
};

Decoder load_decoder(const Compiler* compiler, const fs::path& folder, const DecoderOptions& options) {
  const models::Checkpoint checkpoint{folder};
  const Settings settings{checkpoint.config(), options, compiler != nullptr};
  std::future<void> compiling;
  if (settings.engine == DecoderEngine::megakernel)
    compiling = models::MegakernelEngine::compile_ahead(*compiler, checkpoint.config(), settings.max_context,
                                                        settings.max_blocks);
  return Decoder{models::load_model(compiler, checkpoint, options.progress), options};
}

}  // namespace

struct detail::DecoderState {
  DecoderState(const Model& model, const Settings& settings)
      : cache{Access::state(model), settings.cache}, max_blocks{settings.max_blocks} {
    if (cache.gpu != nullptr) drawer.emplace(*cache.gpu, 1);
  }

  int position() const { return cache.ledger.length(sequence); }

  void require_room(std::int64_t tokens) const {
    if (tokens <= cache.layout.max_context - position()) return;
    fail("the context is full: it holds {} tokens and has no room for {} more, since max_context is {}",
         position(), tokens, cache.layout.max_context);
  }

  void require_room(std::int64_t prompt, int max_tokens) const {
    if (prompt + max_tokens <= cache.layout.max_context - position()) return;
    fail(
        "the context is full: max_context is {}, too few for the {} tokens that it holds, a prompt of {} and "
        "a max_tokens of {}",
        cache.layout.max_context, position(), prompt, max_tokens);
  }

  /// Throws if a step is known to have gone wrong since the last reset.
  void require_sound() const {
    if (lost) fail<Error>("the context was lost when no token was possible: reset the decoder");
    if (megakernel) megakernel->require_sound();
  }

  void try_to_add_megakernel() {
    const auto explain = [](const Error& error) {
      log::warn("the composed engine takes the megakernel's place: {}", error.what());
    };
    try {
      megakernel = std::make_unique<models::MegakernelEngine>(*cache.gpu, max_blocks);
    } catch (const Unavailable& error) {
      explain(error);
    } catch (const CompileError& error) {
      explain(error);
    }
  }

  /// For a call that changes the context.
  void admit(std::span<const int> tokens) {
    config.require_tokens(tokens);
    require_room(std::ssize(tokens));
    ++changes;
  }

  void forward(std::span<const int> tokens) { cache.forward(std::array{Feed{sequence, tokens}}); }

  /// For a step that does not go through `forward`.
  models::Pass open_step() {
    require_sound();
    cache.logits = cache.engine->begin_batch(1);
    return cache.ledger.open_step(sequence);
  }

  /// Does at least the run's first token.
  void draw_and_step(const ops::Draw& how, models::Run run) {
    ++changes;
    if (!drawer || !cache.logits || !cache.ledger.can_step(sequence)) {
      const int token = how.choose(cache.host_logits(), position(), 0);
      require_sound();
      if (token == ops::no_token) fail<Error>("{}", models::no_token_message);
      forward({&token, 1});
      run.hear(token);
      return;
    }
    run.hear = [this, hear = run.hear](int token) {
      cache.ledger.close_step(sequence, token);
      return hear(token);
    };
    const models::Pass step = open_step();
    drawer->draw(cache.logits, how, position());
    if (engine == DecoderEngine::megakernel ? megakernel->run(step, run) : compose(step, run)) return;
    lost = true;
    fail<Error>("{}", models::no_token_message);
  }

  /// Says whether a token was possible.
  bool compose(const models::Pass& step, const models::Run& run) {
    drawer->fetch();
    cache.engine->run(step);
    const int token = drawer->wait()[0];
    require_sound();
    if (token != ops::no_token) run.hear(token);
    return token != ops::no_token;
  }

  CacheState cache;
  const models::ModelConfig& config = cache.model->config;
  SequenceId sequence = cache.ledger.add();
  int max_blocks;
  std::optional<models::Drawer> drawer;
  std::unique_ptr<models::MegakernelEngine> megakernel;
  DecoderEngine engine = DecoderEngine::reference;
  bool lost = false;
  std::uint64_t changes = 0;
};

Decoder Decoder::load(const Compiler& compiler, const fs::path& folder, const DecoderOptions& options) {
  return load_decoder(&compiler, folder, options);
}

Decoder Decoder::load_reference(const fs::path& folder, const DecoderOptions& options) {
  return load_decoder(nullptr, folder, options);
}

Decoder::Decoder(const Model& model, const DecoderOptions& options) {
  const Settings settings{state_of(model).config, options, state_of(model).on_gpu.has_value()};
  state_ = std::make_unique<detail::DecoderState>(model, settings);
  use_engine(settings.engine);
}

Decoder::Decoder(Decoder&& other) noexcept = default;
Decoder& Decoder::operator=(Decoder&& other) noexcept = default;
Decoder::~Decoder() = default;

detail::DecoderState& Decoder::state() const {
  if (!state_) fail("this decoder has been moved from");
  return *state_;
}

void Decoder::prefill(std::span<const int> tokens) {
  state().admit(tokens);
  state().forward(tokens);
}

void Decoder::step(int token) {
  detail::DecoderState& self = state();
  self.admit({&token, 1});
  if (self.engine != DecoderEngine::megakernel || !self.cache.ledger.can_step(self.sequence))
    return self.forward({&token, 1});
  self.megakernel->step(self.open_step(), token);
  self.cache.ledger.close_step(self.sequence, token);
}

std::vector<float> Decoder::logits() const {
  if (position() == 0) fail("the context is empty, so there are no logits");
  std::vector<float> values = state().cache.host_logits();
  state().require_sound();
  return values;
}

std::vector<int> Decoder::generate(std::span<const int> prompt, const GenerateOptions& options) {
  detail::DecoderState& self = state();
  const ops::Draw draw{options.temperature, options.top_k, options.top_p, options.seed};
  ops::require_not_negative("max_tokens", options.max_tokens);
  self.require_room(std::ssize(prompt), options.max_tokens);
  if (!prompt.empty() || position() == 0) prefill(prompt);

  const std::vector<int>& ends = options.end_tokens ? *options.end_tokens : end_tokens();
  std::vector<int> tokens;
  bool going = true;
  // `on_token` may itself use the decoder, and then a new run must start from what it left.
  const auto hear = [&](int token) {
    tokens.push_back(token);
    const std::uint64_t changes = self.changes;
    going = (!options.on_token || options.on_token(token)) && std::ranges::find(ends, token) == ends.end();
    return going && self.changes == changes;
  };
  while (going && std::ssize(tokens) < options.max_tokens) {
    check_interrupt();
    if (position() == 0) fail("on_token emptied the context, so there is nothing to go on from");
    self.require_room(1);
    const int most =
        std::min(options.max_tokens - static_cast<int>(tokens.size()), max_context() - position());
    self.draw_and_step(draw,
                       {draw.inverse_temperature == 0 ? most : 1, ends, hear, options.on_token != nullptr});
  }
  return tokens;
}

void Decoder::use_engine(DecoderEngine engine) {
  detail::DecoderState& self = state();
  require_possible(engine, self.cache.gpu != nullptr);
  if (engine == DecoderEngine::megakernel && !self.megakernel) self.try_to_add_megakernel();
  ++self.changes;
  self.engine = engine == DecoderEngine::megakernel && !self.megakernel ? DecoderEngine::composed : engine;
}

DecoderEngine Decoder::engine() const { return state().engine; }

std::string Decoder::trace_step(int token) {
  detail::DecoderState& self = state();
  if (engine() != DecoderEngine::megakernel)
    fail("a trace needs the megakernel, and the engine is {}", to_string(engine()));
  self.admit({&token, 1});
  if (!self.cache.ledger.can_step(self.sequence))
    fail("this step cannot be traced: longrope has the context of {} tokens computed again", position());
  std::string trace = self.megakernel->trace_step(self.open_step(), token);
  self.cache.ledger.close_step(self.sequence, token);
  return trace;
}

void Decoder::reset() {
  detail::DecoderState& self = state();
  ++self.changes;
  self.lost = false;
  if (self.megakernel) self.megakernel->mend();
  self.cache.ledger.truncate(self.sequence, 0);
}

int Decoder::position() const { return state().position(); }
int Decoder::max_context() const { return state().cache.layout.max_context; }
int Decoder::vocabulary() const { return state().config.vocabulary; }
const std::vector<int>& Decoder::end_tokens() const { return state().config.end_tokens; }

}  // namespace kjit
