// A Decoder's `generate`. Each token that `on_token` is given leaves the decoder as a `step` of it would, so
// that function may use the decoder too.

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "generate/decoder_state.hpp"

namespace kjit::detail {
namespace {

class Generation {
 public:
  Generation(DecoderState& decoder, std::shared_ptr<models::Task> task,
             const std::function<bool(int)>& on_token)
      : decoder_{decoder}, task_{std::move(task)}, on_token_{on_token} {
    task_->sequence = decoder.sequence;
    task_->may_draft = !task_->mask || !on_token_;  // a mask cannot be taken back, as `on_token` could ask
  }
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;

  ~Generation() {
    decoder_.settle();
    decoder_.log_probs = std::move(task_->scores);
    decoder_.log_probs.resize(task_->log_probs ? emitted_ : 0);
  }

  std::vector<int> run() {
    for (going_ = task_->max_tokens > 0; going_;) {
      check_interrupt();
      if (decoder_.changes != changes_) take_context();
      decoder_.require_room(1);
      decoder_.require_sound();
      stays_on_device() ? run_on_device(false) : run_step();
    }
    return {task_->generated.begin(), task_->generated.begin() + emitted_};
  }

 private:
  bool drafts_are_due() const { return loop_.policy.drafts_are_due(*task_); }

  void take_context() {
    if (decoder_.position() == 0) fail("on_token emptied the context, so there is nothing to go on from");
    const std::span<const int> context = blocks_.tokens(decoder_.sequence);
    task_->tokens.assign(context.begin(), context.end());
    task_->generated.resize(emitted_);
    task_->scores.resize(task_->log_probs ? emitted_ : 0);
    task_->finish.reset();
    task_->error = nullptr;
    changes_ = decoder_.changes;
  }

  /// Says whether the loop's work still counts.
  bool emit() {
    const int token = task_->generated[emitted_++];
    going_ = (!on_token_ || on_token_(token)) && !(task_->finish && emitted_ == std::ssize(task_->generated));
    return going_ && decoder_.changes == changes_;
  }

  bool emit_fed_tokens() {
    while (decoder_.emitted < blocks_.length(decoder_.sequence)) {
      const int row = decoder_.emitted++ - first_position_;
      cache_.logits = rows_.slice(0, row, row + 1);
      if (!emit()) return false;
    }
    return true;
  }

  void run_step() {
    if (!decoder_.task) {
      decoder_.emitted = decoder_.position();
      loop_.adopt({decoder_.task = task_});
    }
    // The next step would overwrite what accepted drafts have left, and a drafter does best with the latest
    // token.
    if (cache_.runner.gpu == nullptr || !task_->drafts.empty() || drafts_are_due() ||
        !blocks_.can_step(decoder_.sequence)) {
      loop_.collect();
      if (!emit_fed_tokens()) return;
      if (task_->error) std::rethrow_exception(task_->error);
      decoder_.require_room(1);
      if (stays_on_device()) return run_on_device(true);
    }
    if (!blocks_.can_step(decoder_.sequence)) {  // longrope has the whole context computed again
      decoder_.feed({&task_->tokens.back(), 1}, true);
      changes_ = decoder_.changes;
      emit();
      return;
    }
    first_position_ = decoder_.emitted;
    loop_.step();
    rows_ = cache_.logits;
    if (task_->error) lose_context();
    emit_fed_tokens();
  }

  /// Greedy steps that need no launch between them, which is worth 4% on a small model.
  bool stays_on_device() const {
    const models::Task& task = *task_;
    return decoder_.engine() == DecoderEngine::megakernel && task.is_greedy(emitted_) &&
           loop_.draft_runner() == nullptr && task.drafts.empty() && !drafts_are_due() &&
           blocks_.can_step(decoder_.sequence);
  }

  void run_on_device(bool has_drawn) {
    decoder_.settle();
    changes_ = decoder_.changes;
    has_drawn ? take_context() : loop_.sampler->start(cache_.require_logits(false), {task_});
    const int first = cache_.layout.drawn_id(device::Drawn::next_token, 0);
    const auto take = [&](int token) {
      blocks_.close_piece(decoder_.sequence, {&token, 1});
      task_->take(token);
      if (loop_.policy.budget) loop_.policy.budget->count_tokens(1);
      return emit() && !drafts_are_due();
    };
    const int most = std::min(task_->tokens_left(), cache_.layout.max_context - decoder_.position());
    const bool possible = cache_.runner.megakernel->generate(
        decoder_.open_step(first), {most, task_->end_tokens, take, on_token_ || loop_.drafter});
    cache_.runner.require_sound();
    if (possible) return;
    task_->take(ops::no_token);
    lose_context();
  }

  /// The GPU has taken a step with no token.
  [[noreturn]] void lose_context() const {
    decoder_.lost = true;
    std::rethrow_exception(task_->error);
  }

  DecoderState& decoder_;
  models::Loop& loop_ = decoder_.loop;
  CacheState& cache_ = decoder_.cache;
  models::BlockManager& blocks_ = decoder_.blocks;
  const std::shared_ptr<models::Task> task_;
  const std::function<bool(int)>& on_token_;
  std::optional<std::uint64_t> changes_;  // the decoder's, when the task last had its context
  int emitted_ = 0;
  bool going_ = true;

  // Of the latest step.
  ConstTensorView rows_;
  int first_position_ = 0;
};

}  // namespace

std::vector<int> generate(DecoderState& decoder, std::shared_ptr<models::Task> task,
                          const std::function<bool(int)>& on_token) {
  return Generation{decoder, std::move(task), on_token}.run();
}

}  // namespace kjit::detail
