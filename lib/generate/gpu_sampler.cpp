#include <cstddef>

#include "engine/composed/plan.hpp"
#include "generate/sampler.hpp"

namespace kjit::models {
namespace {

using device::SampledRow;

class GpuSampler final : public BatchSampler {
 public:
  GpuSampler(const Runner& runner, const CacheLayout& layout, int vocabulary, bool only_drafts)
      : BatchSampler{runner, vocabulary},
        gpu_{*runner.gpu},
        op_{Sampler::compile(gpu_.weights.compiler, {DType::f32, vocabulary})},
        host_masks_{context_, only_drafts ? 0 : std::size_t{1} * pitch() * (1 + mask_words())} {
    const TensorView& logits = gpu_.step.logits;
    const Sampler::Args largest{.logits = logits.slice(1, 0, vocabulary),
                                .tokens = shaped(drawn_, {pitch()}),
                                .log_probs = shaped(logits, {pitch()})};
    arena_.add(workspace_, DType::u8, {op_.workspace_bytes(largest)});
    arena_.add(settings_, DType::u8, {pitch(), sizeof(SampledRow)});
    arena_.add(histories_, DType::u8, {pitch(), sizeof(device::History)});
    arena_.add(history_tokens_, DType::i32, {std::max(layout.max_context, 1 << 18)});
    if (!only_drafts) arena_.add(counts_, DType::i32, {pitch(), vocabulary});
    if (!only_drafts)
      arena_.add(device_biases_, DType::u8,
                 {pitch(), std::min(vocabulary, most_biases), sizeof(device::Bias)});
    arena_.add(masks_, DType::i32, {pitch(), mask_words()});
    arena_.add(scored_tokens_, DType::i32, {pitch()});
    arena_.add(scores_, DType::f32, {host_scores_.size()});
    arena_.add(top_tokens_, DType::i32, {host_top_tokens_.size()});
    arena_.allocate(fmt::format("the sampler's {} rows", pitch()));
  }

  TokenLogProbs log_probs(int row, int count) const override {
    TokenLogProbs scores{host_scores_[row]};
    for (int i = row * top_count_; i < row * top_count_ + count && host_top_tokens_[i] != ops::no_token; ++i)
      scores.likeliest.emplace_back(host_top_tokens_[i], host_scores_[rows() + i]);
    return scores;
  }

 private:
  int rows() const { return static_cast<int>(rows_.size()); }
  int mask_words() const { return ceil_div(vocabulary_, 32); }
  LaunchConfig thread_for_each_row(bool dependent) const {
    return {.grid = ceil_div(rows(), 128), .block = 128, .dependent = dependent};
  }

  template <class T>
  ConstTensorView column(T SampledRow::*member, std::int64_t count) const {
    const auto offset = reinterpret_cast<const std::byte*>(&(rows_[0].*member)) -
                        reinterpret_cast<const std::byte*>(rows_.data());
    return {static_cast<std::byte*>(settings_.data) + offset,
            std::same_as<T, long long> ? DType::i64
            : std::same_as<T, int>     ? DType::i32
                                       : DType::f32,
            settings_.device,
            {count},
            {sizeof(SampledRow) / sizeof(T)}};
  }

  void prepare(bool whole) override {
    args_ = {.workspace = workspace_};
    top_count_ = 0;
    if (rows_.empty()) return;
    stream_.copy(settings_.data, rows_.data(), rows_.size() * sizeof(SampledRow));
    if (std::ranges::any_of(rows_, device::is_drawn, &SampledRow::shift))
      shift_rows_.launch(stream_, thread_for_each_row(false), settings_.data, rows(), drawn());
    if (!whole) return;
    if (!biases_.empty())
      stream_.copy(device_biases_.data, biases_.data(), biases_.size() * sizeof(device::Bias));
    args_.forced = column(&SampledRow::forced, rows());
    add_counts();
    add_log_probs();
  }

  /// They are made anew for each draw, since a task's row changes. Its tokens are far fewer bytes than its
  /// keys.
  void add_counts() {
    std::vector<device::History> histories;
    std::vector<int> tokens;
    const auto size = [&] { return static_cast<int>(tokens.size()); };
    const auto count = [&] {
      stream_.copy(history_tokens_.data, tokens.data(), tokens.size() * sizeof(int));
      stream_.copy(histories_.data, histories.data(), histories.size() * sizeof(device::History));
      count_tokens_.launch(stream_, {.grid = histories.size(), .block = 1024}, histories_.data,
                           history_tokens_.data, settings_.data, drawn(), counts_.data, vocabulary_);
      histories.clear();
      tokens.clear();
    };
    for (int row = 0; row < rows(); ++row) {
      const Task& task = *owners_[row];
      if (task.penalties == ops::Penalties{} || rows_[row].forced >= 0) continue;
      if (rows_[row].earlier > 0) {
        histories.emplace_back(histories.back()).row = row;
        continue;
      }
      const std::span prompt =
          prompt_of(task).first(task.penalties.repetition == 1 ? 0 : prompt_of(task).size());
      if (size() + std::ssize(prompt) + std::ssize(task.generated) > history_tokens_.shape[0]) count();
      const int begin = size();
      tokens.insert(tokens.end(), prompt.begin(), prompt.end());
      tokens.insert(tokens.end(), task.generated.begin(), task.generated.end());
      histories.push_back({row, begin, begin + static_cast<int>(prompt.size()), size()});
    }
    if (histories.empty()) return;
    count();
    args_.counts = counts_.slice(0, 0, rows());
    args_.repetition_penalties = column(&SampledRow::repetition_penalty, rows());
    args_.presence_penalties = column(&SampledRow::presence_penalty, rows());
    args_.frequency_penalties = column(&SampledRow::frequency_penalty, rows());
  }

  void add_log_probs() {
    std::optional<int> most;
    for (int row = 0; row < rows(); ++row) most = std::max(most, likeliest_of(row));
    top_count_ = most.value_or(0);
    if (most) args_.log_probs = scores_.slice(0, 0, rows());
    if (top_count_ == 0) return;
    args_.top_tokens = shaped(top_tokens_, {rows(), top_count_});
    args_.top_log_probs = shaped(scores_.slice(0, rows(), scores_.shape[0]), {rows(), top_count_});
  }

  std::span<std::uint32_t> add_mask(int row) override {
    const auto host_row = [&](int index) {
      return &host_masks_[std::size_t{1} * index * (1 + mask_words())];
    };
    for (int each = 0; !args_.mask && each < rows(); ++each) *host_row(each) = 0;
    args_.mask = masks_.slice(0, 0, rows());
    *host_row(row) = 1;
    return {host_row(row) + 1, static_cast<std::size_t>(mask_words())};
  }

  void sample(const ConstTensorView& logits, const TensorView& tokens, int later) override {
    const std::int64_t count = logits.shape[0];
    args_.logits = logits;
    args_.tokens = tokens;
    args_.start_position = later;
    args_.seeds = column(&SampledRow::seed, count);
    args_.positions = column(&SampledRow::position, count);
    args_.top_ks = column(&SampledRow::top_k, count);
    args_.temperatures = column(&SampledRow::temperature, count);
    args_.top_ps = column(&SampledRow::top_p, count);
    args_.min_ps = column(&SampledRow::min_p, count);
    if (args_.mask)
      take_masks_.launch(stream_, {.grid = rows(), .block = 1024}, host_masks_.data(), masks_.data,
                         mask_words());
    biases_.empty() ? op_.execute(stream_, args_) : sample_with_biases();
  }

  /// They go into the logits and out again, since log-probabilities and a Decoder's caller see those as they
  /// came.
  void sample_with_biases() const {
    const auto bias = [&](bool undo) {
      const auto count = static_cast<int>(biases_.size());
      bias_logits_.launch(stream_, {.grid = ceil_div(count, 128), .block = 128}, device_biases_.data, count,
                          args_.logits.data, args_.logits.strides[0], undo);
    };
    Sampler::Args draws = args_;
    draws.log_probs = draws.top_tokens = draws.top_log_probs = {};
    bias(false);
    op_.execute(stream_, draws);
    bias(true);
    if (!args_.log_probs) return;
    Sampler::Args scores = args_;
    scores.forced = args_.tokens;
    scores.tokens = scored_tokens_.slice(0, 0, rows());
    op_.execute(stream_, scores);
  }

  /// The kernel writes to the host's memory itself, which is quicker than a copy.
  void verify() override {
    verify_drafts_.launch(stream_, thread_for_each_row(true), settings_.data, rows(), drawn(), pitch(),
                          report_.data());
    if (args_.log_probs)
      stream_.copy(host_scores_.data(), scores_.data, sizeof(float) * rows() * (1 + top_count_));
    if (top_count_ > 0)
      stream_.copy(host_top_tokens_.data(), top_tokens_.data, sizeof(int) * rows() * top_count_);
    reported_.record(stream_);
  }

  std::span<const int> report() override {
    reported_.synchronize();
    return report_;
  }

  const DeviceBuffers& gpu_;
  const Context& context_ = gpu_.arena.context;
  const Stream& stream_ = gpu_.arena.stream;
  const Sampler op_;
  const Module kernels_ = gpu_.weights.compiler.compile(tokens_program());
  const Kernel shift_rows_ = kernels_.kernel("shift_rows");
  const Kernel count_tokens_ = kernels_.kernel("count_tokens");
  const Kernel verify_drafts_ = kernels_.kernel("verify_drafts");
  const Kernel take_masks_ = kernels_.kernel("take_masks");
  const Kernel bias_logits_ = kernels_.kernel("bias_logits");
  Sampler::Args args_;
  int top_count_ = 0;

  TensorView workspace_;
  TensorView settings_;
  TensorView histories_;
  TensorView history_tokens_;  // of some rows at a time
  TensorView counts_;
  TensorView device_biases_;
  TensorView masks_;
  TensorView scored_tokens_;
  TensorView scores_;  // of the drawn tokens, and then of the likeliest
  TensorView top_tokens_;
  PinnedBuffer<std::uint32_t> host_masks_;
  PinnedBuffer<int> report_{context_, std::size_t{2} * pitch()};
  PinnedBuffer<float> host_scores_{context_, std::size_t{1 + device::max_top_count} * pitch()};
  PinnedBuffer<int> host_top_tokens_{context_, std::size_t{device::max_top_count} * pitch()};
  Event reported_{context_};
  Arena arena_{context_, stream_};  // last, since it waits for the work that uses all of these
};

}  // namespace

std::unique_ptr<BatchSampler> gpu_sampler(const Runner& runner, const CacheLayout& layout, int vocabulary,
                                          bool only_drafts) {
  return std::make_unique<GpuSampler>(runner, layout, vocabulary, only_drafts);
}

}  // namespace kjit::models
