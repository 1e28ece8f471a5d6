#include <kjit/serving/scheduler.hpp>

#include <unistd.h>

#include <thread>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "engine/weight_update.hpp"
#include "generate/inbox.hpp"
#include "ops/spec_checks.hpp"

namespace kjit {

class detail::SchedulerState {
 public:
  SchedulerState(const Model& model, const models::Settings& settings)
      : config{state_of(model).config}, sequences{settings.rules.sequences}, cache{settings.cache} {
    auto loop = make_loop({model, settings}, engine);
    inbox->publish(loop->policy);
    // The thread has the weights, so that closing it lets go of them, asleep or not.
    auto source = std::make_shared<Source>(Source{model, settings});
    source->settings.trained_weights = loop->drafter_weights;
    source_ = source;
    thread_ = std::thread{
        [source, loop = std::move(loop), own = inbox]() mutable { models::serve(std::move(loop), own); }};
    worker_ = thread_.get_id();
  }

  SchedulerState(const SchedulerState&) = delete;
  SchedulerState& operator=(const SchedulerState&) = delete;

  ~SchedulerState() {
    close();
    if (thread_.joinable()) thread_.detach();
  }

  /// A callback may close it too, and cannot wait for its own thread.
  void close() {
    if (is_forked()) return;
    inbox->close();
    if (std::this_thread::get_id() != worker_) std::call_once(joined_, [&] { thread_.join(); });
  }

  void borrow_loop(std::string_view what, const std::function<void(std::unique_ptr<models::Loop>&)>& use) {
    if (std::this_thread::get_id() == worker_)
      fail("{}: a request's callback cannot wait for that request", what);
    inbox->borrow_loop(use);
  }

  void require_whole(std::string_view what) const {
    if (config.ranks) fail("{}: it is not served for a model that is split among ranks", what);
  }

  void update_weights(const std::map<std::string, ConstTensorView>& tensors) {
    const models::WeightUpdate update{config, tensors};
    borrow_loop("update_weights", [&](std::unique_ptr<models::Loop>& loop) {
      const ModelState& model = state_of(source_.lock()->model);
      const models::Runner* drafts = loop ? loop->draft_runner() : nullptr;
      if (model.runners.use_count() - 1 >
          (loop ? 1 : 0) + (drafts != nullptr && drafts->model.get() == &model ? 1 : 0))
        fail("update_weights: another Cache, Decoder or Scheduler has this model, and would keep old keys");
      if (loop && model.on_gpu) loop->cache.runner.gpu->arena.stream.synchronize();
      update.write(model);
      if (loop) loop->policy.forget_prefixes();
    });
  }

  void wake_up() {
    borrow_loop("wake_up", [&](std::unique_ptr<models::Loop>& loop) {
      if (loop) return;
      DecoderEngine same = engine;
      loop = make_loop(*source_.lock(), same);
      loop->policy.count_from(inbox->counts(), inbox->draft_counts());
    });
  }

  bool is_forked() const { return ::getpid() != process_; }

  const models::ModelConfig config;  // a copy, so that closing it lets go of the weights
  const int sequences;
  const CacheOptions cache;
  DecoderEngine engine = DecoderEngine::reference;
  const std::shared_ptr<models::Inbox> inbox = std::make_shared<models::Inbox>();

 private:
  struct Source {
    Model model;
    models::Settings settings;
  };

  static std::unique_ptr<models::Loop> make_loop(const Source& source, DecoderEngine& chosen) {
    auto loop = std::make_unique<models::Loop>(source.model, source.settings);
    loop->cache.runner.remedy = "make a new scheduler";
    if (loop->cache.runner.gpu != nullptr)  // no request is to wait for a compile, or for memory
      chosen = loop->prepare_megakernel(source.settings.pass_sizes(loop->cache.config))
                   ? DecoderEngine::megakernel
                   : DecoderEngine::composed;
    return loop;
  }

  std::weak_ptr<const Source> source_;
  const pid_t process_ = ::getpid();
  std::thread thread_;
  std::thread::id worker_;
  std::once_flag joined_;
};

using Until = detail::ReplyState::Until;

detail::ReplyState& Reply::state() const {
  if (!state_) fail("this reply has been moved from");
  return *state_;
}

Reply& Reply::operator=(Reply&& other) noexcept {
  Reply taken{std::move(other)};
  std::swap(state_, taken.state_);
  return *this;
}

Reply::~Reply() {
  if (state_) state_->cancel();
}

ReplyPart Reply::read() { return state().read(Until::news); }
ReplyPart Reply::read_all() { return state().read(Until::end); }
ReplyPart Reply::poll() { return state().read(Until::now); }
void Reply::cancel() { state().cancel(); }

Scheduler Scheduler::load(const Compiler& compiler, const fs::path& folder, const SchedulerOptions& options) {
  const models::Checkpoint checkpoint{folder};
  const auto compiling = models::Settings::check(checkpoint.config(), options, true)
                             .compile_ahead(compiler, checkpoint.config());
  return Scheduler{models::load_model(&compiler, checkpoint, options.progress), options};
}

Scheduler::Scheduler(const Model& model, const SchedulerOptions& options) {
  if (const auto& ranks = models::config_of(model).ranks; ranks && ranks->rank() != 0)
    fail("rank 0 makes the scheduler, and rank {} must follow it", ranks->rank());
  // Another process may take the free memory between the look and the allocation. Both then try again with
  // half, so that two which start together both fit.
  std::int64_t most_room = INT64_MAX;
  for (int tries_left = 3; !state_; --tries_left) {
    const auto settings = models::Settings::of(state_of(model), options, most_room);
    try {
      state_ = std::make_unique<detail::SchedulerState>(model, settings);
    } catch (const OutOfMemory& error) {
      if (tries_left == 0 || !settings.room || state_of(model).config.ranks) throw;
      log::info("the scheduler tries a smaller cache: {}", error.what());
      most_room = options.tokens ? INT64_MAX : *settings.room / 2;
      std::this_thread::sleep_for(std::chrono::milliseconds{200});  // for the other to let go too
    }
  }
}

void Scheduler::follow(const Model& model, const SchedulerOptions& options) {
  if (const auto& ranks = state_of(model).config.ranks; !ranks || ranks->rank() == 0)
    fail("only the ranks of a split model after the first can follow a scheduler");
  const auto settings = models::Settings::of(state_of(model), options);
  detail::CacheState cache{model, settings.cache, settings.extras};
  models::follow_steps(cache);
}
Scheduler::Scheduler(Scheduler&& other) noexcept = default;
Scheduler& Scheduler::operator=(Scheduler&& other) noexcept = default;
Scheduler::~Scheduler() = default;

detail::SchedulerState& Scheduler::state() const {
  if (!state_) fail("this scheduler has been moved from");
  if (state_->is_forked()) fail("this scheduler's thread is in the process that this one was forked from");
  return *state_;
}

Reply Scheduler::submit(Request request) {
  const std::int64_t size = std::ssize(request.prompt);
  if (size >= max_context())
    fail("prompt: its {} tokens leave no room for another, since max_context is {}", size, max_context());
  blaming("prompt", [&] { state().config.require_tokens(request.prompt); });
  ops::require_range("max_tokens", request.max_tokens, 1, max_context() - size,
                     fmt::format("the prompt has {} tokens, and max_context is {}", size, max_context()));
  const auto task = std::make_shared<models::Task>(std::move(request), state().config);
  const auto reply = task->reply = std::make_shared<detail::ReplyState>(state().inbox);
  state().inbox->post(task);
  return detail::Access::make<Reply>(reply);
}

void Scheduler::update_weights(const std::map<std::string, ConstTensorView>& tensors) {
  state().require_whole("update_weights");
  state().update_weights(tensors);
}

void Scheduler::reset_prefix_cache() {
  state().borrow_loop("reset_prefix_cache", [](std::unique_ptr<models::Loop>& loop) {
    if (loop) loop->policy.forget_prefixes();
  });
}

void Scheduler::sleep() {
  state().require_whole("sleep");
  state().borrow_loop("sleep", [](std::unique_ptr<models::Loop>& loop) { loop.reset(); });
}

void Scheduler::wake_up() { state().wake_up(); }

void Scheduler::close() {
  if (state_) state_->close();
}

SchedulerCounts Scheduler::counts() const { return state().inbox->counts(); }
DraftCounts Scheduler::draft_counts() const { return state().inbox->draft_counts(); }
int Scheduler::sequences() const { return state().sequences; }
int Scheduler::max_context() const { return *state().cache.max_context; }
int Scheduler::tokens() const { return *state().cache.tokens; }
int Scheduler::chunk() const { return state().cache.chunk; }
DecoderEngine Scheduler::engine() const { return state().engine; }
int Scheduler::vocabulary() const { return state().config.vocabulary; }
const std::vector<int>& Scheduler::end_tokens() const { return state().config.end_tokens; }

}  // namespace kjit
