#include "models/decoder_state.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "models/drafts/speculation.hpp"

namespace kjit {

using detail::DecoderState;
using enum DecoderEngine;

models::DecoderSettings::DecoderSettings(const ModelConfig& config, const DecoderOptions& options,
                                         bool on_gpu)
    : cache{.sequences = 1, .max_context = options.max_context, .chunk = options.chunk},
      engine{options.engine.value_or(!on_gpu        ? reference
                                     : config.ranks ? composed
                                                    : megakernel)},
      drafts{options.drafts.value_or(options.draft_model ? 4 : 0)} {
  cache.max_context = CacheLayout{config, cache}.max_context;
  cache.max_blocks = options.max_blocks.value_or(INT32_MAX);
  ops::require_range("max_blocks", *cache.max_blocks, 1, INT32_MAX);
  require_possible(engine, on_gpu);
  ops::require_range("drafts", drafts, options.draft_model ? 1 : 0, device::megakernel::max_tokens - 1,
                     options.draft_model ? "with a draft model" : "");
  if (drafts > 0 && config.ranks) fail("drafts: the megakernel checks them, and it stays on one GPU");
  if (options.draft_model) require_same_tokens(config, *options.draft_model);
}

std::vector<int> models::DecoderSettings::pass_sizes() const {
  return {megakernel_widths.begin(), std::ranges::find(megakernel_widths, megakernel_width(drafts + 1)) + 1};
}

DecoderState::DecoderState(const Model& model, const models::DecoderSettings& its_settings)
    : settings{its_settings}, cache{Access::state(model), settings.cache, {.spare_slots = settings.drafts}} {
  cache.remedy = "reset the decoder";
  if (cache.gpu != nullptr) drawer_.emplace(*cache.gpu, 1);
  use_engine(settings.engine);
}

DecoderState::~DecoderState() = default;

void DecoderState::require_room(std::int64_t tokens) const {
  if (tokens <= cache.layout.max_context - position()) return;
  fail("the context is full: it holds {} tokens and has no room for {} more, since max_context is {}",
       position(), tokens, cache.layout.max_context);
}

void DecoderState::require_room(std::int64_t prompt, int max_tokens) const {
  if (prompt + max_tokens <= cache.layout.max_context - position()) return;
  fail(
      "the context is full: max_context is {}, too few for the {} tokens that it holds, a prompt of {} and "
      "a max_tokens of {}",
      cache.layout.max_context, position(), prompt, max_tokens);
}

void DecoderState::require_sound() const {
  if (lost_) fail<Error>("the context was lost when no token was possible: reset the decoder");
  cache.require_sound();
}

void DecoderState::use_engine(DecoderEngine wanted) {
  models::require_possible(wanted, cache.gpu != nullptr);
  const bool serves_all = wanted == megakernel && cache.prepare_megakernel(settings.pass_sizes());
  engine = wanted == megakernel && !serves_all && !cache.prepare_megakernel({1}) ? composed : wanted;
  checks_drafts = engine == reference || serves_all;
  ++changes;
}

void DecoderState::begin_change() {
  ++changes;
  if (const auto slot = std::exchange(state_slot_, {}); slot && slot != own_slot())
    cache.engine->copy_slot(*slot, own_slot());
}

void DecoderState::reset() {
  begin_change();
  lost_ = false;
  if (cache.megakernel) cache.megakernel->mend();
  if (speculation) speculation->reset();
  cache.ledger.truncate(sequence, 0);
}

void DecoderState::feed(std::span<const int> tokens, bool as_step) {
  config.require_tokens(tokens);
  require_room(std::ssize(tokens));
  begin_change();
  const bool steps = as_step && cache.ledger.can_step(sequence, static_cast<int>(tokens.size()));
  cache.forward(std::array{Feed{sequence, tokens}}, steps ? engine : composed);
}

models::Pass DecoderState::open_step(int tokens) {
  require_sound();
  begin_change();
  cache.logits = cache.engine->begin_batch(tokens);
  models::Pass pass;
  cache.ledger.open_piece(pass, sequence, tokens).wanted = tokens;
  return pass;
}

std::string DecoderState::trace(int token) {
  config.require_tokens({&token, 1});
  require_room(1);
  if (!cache.ledger.can_step(sequence))
    fail("this step cannot be traced: longrope has the context of {} tokens computed again", position());
  models::Pass step = open_step();
  step.pieces[0].tokens = &token;
  std::string events = cache.megakernel->trace(step);
  require_sound();
  cache.ledger.close_piece(sequence, {&token, 1});
  return events;
}

int DecoderState::draw(const ops::Draw& how) {
  int token = ops::no_token;
  if (drawer_ && cache.logits) {
    drawer_->draw(cache.logits, how, position());
    drawer_->fetch();
    token = drawer_->wait()[0];
  } else {
    token = how.choose(cache.host_logits(), position(), 0);
  }
  require_sound();
  if (token == ops::no_token) fail<Error>("{}", models::no_token_message);
  return token;
}

void DecoderState::draw_and_step(const ops::Draw& how, models::Run run) {
  if (!drawer_ || !cache.logits || !cache.ledger.can_step(sequence)) {
    const int token = draw(how);
    feed({&token, 1}, true);
    run.hear(token);
    return;
  }
  run.hear = [this, hear = run.hear](int token) {
    cache.ledger.close_piece(sequence, {&token, 1});
    return hear(token);
  };
  if (how.inverse_temperature != 0) run.most = 1;
  drawer_->draw(cache.logits, how, position());
  const models::Pass step = open_step();
  const bool possible = engine == megakernel ? cache.megakernel->generate(step, run) : compose(step, run);
  cache.require_sound();
  if (possible) return;
  lost_ = true;
  fail<Error>("{}", models::no_token_message);
}

bool DecoderState::compose(const models::Pass& step, const models::Run& run) {
  drawer_->fetch();
  cache.run(step, composed);
  const int token = drawer_->wait()[0];
  require_sound();
  if (token != ops::no_token) run.hear(token);
  return token != ops::no_token;
}

models::Checked DecoderState::check(std::span<const int> tokens, const ops::Draw& how,
                                    const std::function<bool(int)>& hear) {
  const int count = static_cast<int>(tokens.size());
  models::Pass pass = open_step(count);
  models::Piece& piece = pass.pieces[0];
  piece.tokens = tokens.data();
  piece.first_spare_slot = first_spare_slot();
  const ConstTensorView rows = std::exchange(cache.logits, {});
  cache.run(pass, engine);
  if (cache.gpu != nullptr && !draft_drawer_) draft_drawer_.emplace(*cache.gpu, settings.drafts + 1);
  if (draft_drawer_) draft_drawer_->draw(rows, how, piece.position + 1);

  // The hearer may use the decoder, so each token leaves it as a step would.
  for (int i = 0;; ++i) {
    cache.ledger.close_piece(sequence, tokens.subspan(i, 1));
    cache.logits = rows.slice(0, i, i + 1);
    state_slot_ = piece.slot_after(i);
    if (!hear(tokens[i])) return {i, {}};
    const int next =
        draft_drawer_ ? draft_drawer_->wait()[i] : how.choose(cache.host_logits(), position(), 0);
    require_sound();
    if (next == ops::no_token) return {i, {}};
    if (i + 1 == count || next != tokens[i + 1]) return {i, next};
  }
}

void DecoderState::try_out(const std::function<void()>& work) {
  const int length = position();
  begin_change();
  cache.engine->copy_slot(own_slot(), first_spare_slot());
  work();
  cache.ledger.take_back(sequence, length);
  cache.logits = {};
  state_slot_ = first_spare_slot();
}

}  // namespace kjit
