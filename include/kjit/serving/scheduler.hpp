#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <kjit/models/model.hpp>
#include <kjit/models/sampling.hpp>

namespace kjit {

namespace detail {
class ReplyState;
class SchedulerState;
}  // namespace detail

struct SchedulerOptions {
  /// The most requests that run at once. By default up to 1,024, as the memory allows, and 16 on the CPU.
  std::optional<int> sequences{};
  /// Of a request's prompt and `max_tokens` together. By default the model's limit, or `tokens` if that is
  /// less.
  std::optional<int> max_context{};
  /// In the cache. By default what nine tenths of the GPU's free memory hold, and 65,536 on the CPU.
  std::optional<int> tokens{};
  /// The most tokens in a step, which bounds the wait between two of a reply's. By default up to 8,192, as
  /// the memory allows, and 128 on the CPU.
  std::optional<int> chunk{};

  /// A request's tokens and log-probabilities are then the same bits, whatever else runs or has run.
  bool batch_invariant = false;
  bool reuse_prefixes = true;

  // As in CacheOptions.
  DType dtype = DType::bf16;
  std::optional<DecoderEngine> engine{};
  std::optional<int> max_blocks{};

  LoadProgress progress{};

  // As in DecoderOptions.
  std::optional<int> drafts{};
  std::optional<Model> draft_model{};
  std::optional<std::string> draft_format{};
  bool always_draft = false;

  /// The share of the GPU's whole memory that the weights and the cache may take, if so much is free.
  std::optional<double> gpu_memory_utilization{};
  /// Of pinned host memory, for the prefixes that the cache evicts. Each rank takes so much.
  std::int64_t host_cache_bytes = 0;
};

struct Request {
  std::vector<int> prompt{};
  KJIT_SAMPLING_SETTINGS(std::nullopt);  // the scheduler's thread calls the mask

  /// Called on the scheduler's thread whenever the reply has news. It must be quick, and must not throw.
  std::function<void()> on_news{};

  /// Only requests with the same one share prefixes, so that none can tell from the cache what others sent.
  std::string cache_salt{};

  /// Asks for the log-probability of each of the prompt's tokens but the first, and those of 0 to 32 of the
  /// likeliest in its place. The prompt is then computed whole, whatever is cached.
  std::optional<int> prompt_log_probs{};

  /// Lets any of the scheduler's threads call the mask, while others call those of other requests.
  bool parallel_mask = false;
};

enum class Finish { end_token, max_tokens, cancelled };

/// What a request has produced since the last read.
struct ReplyPart {
  std::vector<int> tokens{};                      ///< An end token is included.
  std::vector<TokenLogProbs> log_probs{};         ///< One for each, if the request asked.
  std::optional<Finish> finish{};                 ///< Set once no more tokens will come.
  int cached_tokens = 0;                          ///< Of the prompt, that did not need computing.
  std::vector<TokenLogProbs> prompt_log_probs{};  ///< All of them, in the part with the first token.
  double queued_seconds = 0;                      ///< That it waited for room, once it has begun.
};

/// A request's tokens. They gather here, so a slow reader holds nothing up. Any thread may use it, and
/// destroying it cancels the request.
///
/// If the request fails, a read throws once the tokens before that have been read.
class KJIT_API Reply {
 public:
  Reply(Reply&& other) noexcept = default;
  Reply& operator=(Reply&& other) noexcept;
  ~Reply();

  /// Waits for a token or for the end.
  ReplyPart read();

  /// Waits for the end.
  ReplyPart read_all();

  /// Does not wait.
  ReplyPart poll();

  /// Ends the request within a step or two, unless it has ended.
  void cancel();

 private:
  friend struct detail::Access;
  explicit Reply(std::shared_ptr<detail::ReplyState> state) : state_{std::move(state)} {}

  detail::ReplyState& state() const;

  std::shared_ptr<detail::ReplyState> state_;
};

struct SchedulerCounts {
  int waiting = 0;
  int running = 0;
  int free_tokens = 0;  ///< In the pages that no request holds, some of which keep prefixes.

  // Since it was made.
  std::int64_t prompt_tokens = 0;
  std::int64_t cached_tokens = 0;  ///< Of those.
  std::int64_t generated_tokens = 0;
  std::int64_t set_aside = 0;  ///< Preemptions: times that a request has given up its pages, to go on later.
};

/// Runs many requests on one Model, in batches that they join and leave at any step. It has a cache and a
/// thread of its own, and any number of threads may use it.
class KJIT_API Scheduler {
 public:
  /// From a Hugging Face folder, to run in bf16 on the Compiler's GPU. It compiles while it loads.
  static Scheduler load(const Compiler& compiler, const std::filesystem::path& folder,
                        const SchedulerOptions& options = {});

  /// It shares the model's weights.
  explicit Scheduler(const Model& model, const SchedulerOptions& options = {});

  /// With a model that is split, rank 0 makes the Scheduler, and every other calls this with the same
  /// options. It does this rank's part of each step, and returns when that Scheduler is closed.
  static void follow(const Model& model, const SchedulerOptions& options = {});

  Scheduler(Scheduler&& other) noexcept;
  Scheduler& operator=(Scheduler&& other) noexcept;
  ~Scheduler();

  /// Throws InvalidArgument, naming the field, for a request that cannot be served. It does not wait, and no
  /// request is refused for want of room.
  Reply submit(Request request);

  // These four wait until the requests submitted before them have ended, and later ones wait for them.

  /// Writes tensors over the model's weights of those names, which are transformers', and forgets every
  /// prefix. They may be any of the weights, in bf16, f16 or f32, dense, and ready to be read. If it throws
  /// InvalidArgument, nothing has changed.
  void update_weights(const std::map<std::string, ConstTensorView>& tensors);
  void reset_prefix_cache();

  /// Gives back the memory of the cache, and keeps the weights. Requests fail until `wake_up`.
  void sleep();

  /// If that memory is not free, it throws OutOfMemory and stays asleep.
  void wake_up();

  /// Cancels every request and frees the cache, as destroying it does.
  void close();

  /// Throws if it is closed, or if an error of the GPU has stopped it.
  SchedulerCounts counts() const;
  DraftCounts draft_counts() const;

  // The options as they were filled in.
  int sequences() const;
  int max_context() const;
  int tokens() const;
  int chunk() const;

  /// That takes a step of one token. Large steps on a GPU always go to the composed engine.
  DecoderEngine engine() const;

  int vocabulary() const;
  const std::vector<int>& end_tokens() const;

 private:
  detail::SchedulerState& state() const;

  std::unique_ptr<detail::SchedulerState> state_;
};

}  // namespace kjit
