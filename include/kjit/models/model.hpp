#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <kjit/models/ranks.hpp>
#include <kjit/runtime/compiler.hpp>

namespace kjit {

namespace detail {
struct ModelState;
struct CacheState;
}  // namespace detail

class Cache;

/// One sequence of one Cache. No other ever has its number.
enum class SequenceId : std::int64_t {};

/// Tokens to append to a sequence.
struct Feed {
  SequenceId sequence{};
  std::span<const int> tokens{};
  int logits = 1;  ///< So many of the last tokens get a row of logits: the scores of the token after each.
};

/// What computes a Decoder's steps, or a Cache's batch.
enum class DecoderEngine {
  composed,    ///< Separate ops.
  megakernel,  ///< One launch for a whole pass of up to 16 tokens, or for many steps.
  reference,   ///< The CPU, for `load_reference` alone.
};

KJIT_API std::string_view to_string(DecoderEngine engine) noexcept;

/// Is told how many of the weights' bytes are loaded.
using LoadProgress = std::function<void(std::size_t done, std::size_t total)>;

/// A language model's weights, which never change. Copies share them, and so may any number of threads.
class KJIT_API Model {
 public:
  /// From a Hugging Face folder, to run in bf16 on the Compiler's GPU.
  static Model load(const Compiler& compiler, const std::filesystem::path& folder,
                    const LoadProgress& progress = {});

  /// The same model in f32 on the CPU. It is slow, and there to be compared with.
  static Model load_reference(const std::filesystem::path& folder, const LoadProgress& progress = {});

  /// This rank's share of a model that all of `ranks` load together. Each gets all of the logits.
  static Model load(const Compiler& compiler, const std::filesystem::path& folder, const Ranks& ranks,
                    const LoadProgress& progress = {});
  static Model load_reference(const std::filesystem::path& folder, const Ranks& ranks,
                              const LoadProgress& progress = {});

  /// Appends each feed to its sequence, and gives the rows of logits in the batch's order: [rows, vocabulary]
  /// of f32, which last until the cache's next `forward`. On a GPU it does not wait, and the cache's stream
  /// writes them. A batch that is refused changes nothing.
  ConstTensorView forward(Cache& cache, std::span<const Feed> batch) const;

  int vocabulary() const;
  int max_context() const;  ///< The longest sequence that it was made for.
  const std::vector<int>& end_tokens() const;

 private:
  friend struct detail::Access;
  explicit Model(std::shared_ptr<const detail::ModelState> state) : state_{std::move(state)} {}

  std::shared_ptr<const detail::ModelState> state_;
};

struct CacheOptions {
  int sequences = 16;  ///< The most that it holds at once.
  std::optional<int>
      max_context{};  ///< Of a sequence. By default 8,192, or the model's limit if that is less.
  /// Of all sequences together, which take them in pages of 128. By default each can reach `max_context`.
  std::optional<int> tokens{};
  DType dtype = DType::bf16;  ///< Of keys and values: bf16 or e4m3.
  int chunk = 2048;           ///< A larger batch runs in several passes, which bounds the scratch.

  /// For batches of up to 16 tokens; by default the faster for each. Where the megakernel cannot serve, the
  /// composed engine does.
  std::optional<DecoderEngine> engine{};
  std::optional<int> max_blocks{};  ///< The megakernel takes at most so many multiprocessors. By default all.
};

/// What a Model keeps of some sequences: pages of keys and values, and a slot of recurrent state for each.
///
/// One thread at a time may use it. A call that is refused changes nothing.
class KJIT_API Cache {
 public:
  explicit Cache(const Model& model, const CacheOptions& options = {});

  Cache(Cache&& other) noexcept;
  Cache& operator=(Cache&& other) noexcept;
  ~Cache();

  /// An empty sequence.
  SequenceId add();

  /// A copy, which shares the pages that neither writes to.
  SequenceId fork(SequenceId sequence);

  /// Cuts a sequence back. Recurrent state can only be emptied, and a window lets go of earlier keys 128
  /// tokens after it has passed them.
  void truncate(SequenceId sequence, int length);

  void remove(SequenceId sequence);

  int length(SequenceId sequence) const;

  /// In the pages that no sequence has.
  int free_tokens() const;

  /// Waits for the latest `forward`, and gives its rows end to end.
  std::vector<float> logits() const;

  /// That computed the latest `forward`.
  DecoderEngine engine() const;

  /// Where its work is queued, and work on its logits should be. The reference has none.
  const Stream& stream() const;

 private:
  friend struct detail::Access;

  std::unique_ptr<detail::CacheState> state_;
};

}  // namespace kjit
