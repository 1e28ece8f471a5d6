#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <kjit/models/model.hpp>
#include <kjit/models/sampling.hpp>

namespace kjit {

namespace detail {
struct DecoderState;
}

struct DecoderOptions {
  std::optional<int> max_context{};  ///< In tokens. By default 8,192, or the model's limit if that is less.
  int chunk = 2048;                  ///< Prefill takes this many tokens at a time, which bounds its scratch.
  std::optional<DecoderEngine> engine{};  ///< As for `use_engine`. By default the faster.
  std::optional<int> max_blocks{};  ///< The megakernel takes at most so many multiprocessors. By default all.
  LoadProgress progress{};

  /// Speculative decoding: `generate` guesses up to so many tokens ahead, at most 15, and checks them in one
  /// pass. By default 4 with a draft model, or 7 if that drafts blocks, and else 0.
  std::optional<int> drafts{};

  /// A trained drafter, or a smaller model with the same tokenizer. Without it, drafts come from the
  /// checkpoint's MTP head, or else from the context.
  std::optional<Model> draft_model{};

  DType dtype = DType::bf16;     ///< As in CacheOptions.
  bool batch_invariant = false;  ///< Gives the bits of a Scheduler that has it.

  /// What a trained drafter's plain matrices are rounded to: bf16, fp8, int8 or int4. By default the nearest
  /// to the model's own, but not bf16.
  std::optional<std::string> draft_format{};
  bool always_draft = false;  ///< Makes all the drafts that it may, and not only those that should pay.
};

struct GenerateOptions {
  KJIT_SAMPLING_SETTINGS(0);

  /// Is called with each token while the GPU works on the next. Returning false stops.
  std::function<bool(int token)> on_token{};
};

/// A Model, and the context of one sequence.
///
/// One thread at a time may use it. A call that is refused leaves the context as it was.
class KJIT_API Decoder {
 public:
  /// From a Hugging Face folder, to run in bf16 on the Compiler's GPU.
  static Decoder load(const Compiler& compiler, const std::filesystem::path& folder,
                      const DecoderOptions& options = {});

  /// The same model in f32 on the CPU. It is slow, and there to be compared with.
  static Decoder load_reference(const std::filesystem::path& folder, const DecoderOptions& options = {});

  /// It shares the model's weights.
  explicit Decoder(const Model& model, const DecoderOptions& options = {});

  Decoder(Decoder&& other) noexcept;
  Decoder& operator=(Decoder&& other) noexcept;
  ~Decoder();

  /// Appends tokens to the context. Neither this nor `step` waits for the GPU to finish.
  void prefill(std::span<const int> tokens);
  void step(int token);

  /// The scores of the token that comes next.
  std::vector<float> logits() const;

  /// Appends the prompt, which may be empty if the context is not, and then each token that it chooses. Gives
  /// those, an end token included. The context must have room for `max_tokens`.
  std::vector<int> generate(std::span<const int> prompt, const GenerateOptions& options = {});

  /// One for each token of the latest `generate`, if that asked.
  const std::vector<TokenLogProbs>& log_probs() const;

  /// Takes later steps with this engine, and keeps the context. Where the megakernel cannot serve the model
  /// or the GPU, it logs the reason and uses the composed engine.
  void use_engine(DecoderEngine engine);
  DecoderEngine engine() const;

  /// As `step`, with the megakernel. Gives each block's time in each phase, as the JSON of a Chrome trace.
  std::string trace_step(int token);

  DraftCounts draft_counts() const;

  /// Empties the context.
  void reset();

  /// How many tokens the context holds.
  int position() const;
  int max_context() const;
  int vocabulary() const;
  const std::vector<int>& end_tokens() const;

 private:
  detail::DecoderState& state() const;

  std::unique_ptr<detail::DecoderState> state_;
};

}  // namespace kjit
