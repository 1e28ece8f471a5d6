#include <fmt/core.h>

#include <algorithm>
#include <cstddef>

#include "models/engines/drawer.hpp"
#include "serving/row_drawer.hpp"

namespace kjit::serving {
namespace {

using models::bytes_of;
using models::shaped;

/// The sampler reads each member as a tensor of its own.
struct RowSettings {
  std::int64_t seed;
  int position;
  int top_k;
  float temperature;
  float top_p;
  float min_p;
  ops::Penalties penalties;
};

class GpuDrawer final : public RowDrawer {
 public:
  explicit GpuDrawer(models::ComposedEngine& engine)
      : RowDrawer{engine.config.vocabulary},
        engine_{engine},
        most_rows_{static_cast<int>(engine.drawn().shape[0])} {
    engine.arena.add(settings_, DType::u8, {most_rows_, sizeof(RowSettings)});
    engine.arena.add(histories_, DType::u8, {most_rows_, sizeof(device::History)});
    engine.arena.add(history_tokens_, DType::i32, {std::max(engine.layout.max_context, 1 << 18)});
    engine.arena.add(counts_, DType::i32, {most_rows_, vocabulary_});
    engine.arena.add(masks_, DType::i32, {most_rows_, mask_.size()});
    engine.arena.add(scores_, DType::f32, {host_scores_.size()});
    engine.arena.add(top_tokens_, DType::i32, {host_top_tokens_.size()});
    engine.arena.allocate(fmt::format("the settings of {} draws", most_rows_));
  }

  void start(const ConstTensorView& logits, const Tasks& rows) override {
    rows_ = static_cast<int>(rows.size());
    if (rows_ > 0) {
      Sampler::Args args;
      add_settings(rows, args);
      add_counts(rows, args);
      add_masks(rows, args);
      add_log_probs(rows, args);
      drawer_.draw(logits, {0, 0, 1, 0}, 0, args);
      stream_.copy(host_scores_.data(), scores_.data,
                   args.log_probs ? sizeof(float) * rows_ * (1 + top_count_) : 0);
      stream_.copy(host_top_tokens_.data(), top_tokens_.data, sizeof(int) * rows_ * top_count_);
    }
    drawer_.fetch();
  }

  std::span<const int> wait() override { return drawer_.wait(); }

  TokenLogProbs log_probs(int row, int count) const override {
    TokenLogProbs scores{host_scores_[row]};
    for (int i = row * top_count_; i < row * top_count_ + count && host_top_tokens_[i] != ops::no_token; ++i)
      scores.likeliest.emplace_back(host_top_tokens_[i], host_scores_[rows_ + i]);
    return scores;
  }

 private:
  template <class T>
  ConstTensorView column(const T& member) const {
    const auto offset = reinterpret_cast<const std::byte*>(&member) -
                        reinterpret_cast<const std::byte*>(host_settings_.data());
    return {static_cast<std::byte*>(settings_.data) + offset,
            dtype_of<T>,
            settings_.device,
            {rows_},
            {sizeof(RowSettings) / sizeof(T)}};
  }

  void add_settings(const Tasks& rows, Sampler::Args& args) {
    host_settings_.clear();
    for (const std::shared_ptr<Task>& task : rows) {
      const ops::Draw& draw = task->draw;
      host_settings_.push_back({draw.seed, static_cast<int>(task->tokens.size()), draw.top_k,
                                static_cast<float>(draw.temperature), draw.top_p, draw.min_p,
                                task->penalties});
    }
    stream_.copy(settings_.data, host_settings_.data(), rows.size() * sizeof(RowSettings));
    const RowSettings& first = host_settings_[0];
    args.seeds = column(first.seed);
    args.positions = column(first.position);
    args.top_ks = column(first.top_k);
    args.temperatures = column(first.temperature);
    args.top_ps = column(first.top_p);
    args.min_ps = column(first.min_p);
  }

  /// They are made anew for each draw, since a task's row changes. Its tokens are far fewer bytes than its
  /// keys.
  void add_counts(const Tasks& rows, Sampler::Args& args) {
    std::vector<device::History> histories;
    std::vector<int> tokens;
    const auto size = [&] { return static_cast<int>(tokens.size()); };
    const auto count = [&] {
      stream_.copy(history_tokens_.data, tokens.data(), tokens.size() * sizeof(int));
      stream_.copy(histories_.data, histories.data(), histories.size() * sizeof(device::History));
      count_tokens_.launch(stream_, {.grid = histories.size(), .block = 1024}, histories_.data,
                           history_tokens_.data, counts_.data, vocabulary_);
      histories.clear();
      tokens.clear();
    };
    for (int row = 0; row < rows_; ++row) {
      const Task& task = *rows[row];
      if (task.penalties == ops::Penalties{}) continue;
      const std::span own = task.penalties.repetition == 1 ? task.generated() : std::span{task.tokens};
      if (size() + std::ssize(own) > history_tokens_.shape[0]) count();
      const int begin = size();
      tokens.insert(tokens.end(), own.begin(), own.end());
      histories.push_back({row, begin, size() - static_cast<int>(task.generated().size()), size()});
    }
    if (histories.empty()) return;
    count();
    const ops::Penalties& first = host_settings_[0].penalties;
    args.counts = counts_.slice(0, 0, rows_);
    args.repetition_penalties = column(first.repetition);
    args.presence_penalties = column(first.presence);
    args.frequency_penalties = column(first.frequency);
  }

  void add_masks(const Tasks& rows, Sampler::Args& args) {
    for (int row = 0; row < rows_; ++row) {
      if (!ask_for_mask(*rows[row])) continue;
      if (!args.mask) {
        args.mask = masks_.slice(0, 0, rows_);
        stream_.fill(masks_.data, std::byte{0xff}, bytes_of(masks_.slice(0, 0, rows_)));
      }
      stream_.copy(masks_.slice(0, row, row + 1).data, mask_.data(), mask_.size() * sizeof(mask_[0]));
    }
  }

  void add_log_probs(const Tasks& rows, Sampler::Args& args) {
    std::optional<int> most;
    for (const std::shared_ptr<Task>& task : rows) most = std::max(most, task->log_probs);
    top_count_ = most.value_or(0);
    if (most) args.log_probs = scores_.slice(0, 0, rows_);
    if (top_count_ == 0) return;
    args.top_tokens = shaped(top_tokens_, {rows_, top_count_});
    args.top_log_probs = shaped(scores_.slice(0, rows_, scores_.shape[0]), {rows_, top_count_});
  }

  models::ComposedEngine& engine_;
  const Stream& stream_ = engine_.stream();
  const int most_rows_;
  models::Drawer drawer_{engine_, most_rows_};
  const Kernel count_tokens_ = engine_.plan.token_kernels->kernel("count_tokens");
  int rows_ = 0;
  int top_count_ = 0;

  std::vector<RowSettings> host_settings_;
  TensorView settings_;
  TensorView histories_;
  TensorView history_tokens_;  // of some rows at a time
  TensorView counts_;
  TensorView masks_;
  TensorView scores_;  // of the drawn tokens, and then of the likeliest
  TensorView top_tokens_;
  PinnedBuffer<float> host_scores_{engine_.arena.context,
                                   std::size_t{1 + device::max_top_count} * most_rows_};
  PinnedBuffer<int> host_top_tokens_{engine_.arena.context, std::size_t{device::max_top_count} * most_rows_};
};

}  // namespace

std::unique_ptr<RowDrawer> gpu_drawer(models::ComposedEngine& engine) {
  return std::make_unique<GpuDrawer>(engine);
}

}  // namespace kjit::serving
