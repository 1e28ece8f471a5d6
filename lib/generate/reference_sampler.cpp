#include "generate/sampler.hpp"

namespace kjit::models {
namespace {

class ReferenceSampler final : public BatchSampler {
 public:
  ReferenceSampler(const Runner& runner, int vocabulary)
      : BatchSampler{runner, vocabulary}, report_(2 * drawn_.shape[1]) {}

  TokenLogProbs log_probs(int row, int /*count*/) const override { return log_probs_[row]; }

 private:
  void prepare(bool whole) override {
    whole_ = whole;
    masks_.assign(rows_.size(), {});
    log_probs_.assign(rows_.size(), {});
  }

  std::span<std::uint32_t> add_mask(int row) override {
    masks_[row].resize(ceil_div(vocabulary_, 32));
    return masks_[row];
  }

  void sample(const ConstTensorView& logits, const TensorView& tokens, int later) override {
    for (int row = 0; row < logits.shape[0]; ++row) {
      const Task& task = *owners_[row];
      const std::span raw{static_cast<const float*>(logits.data) + row * logits.strides[0],
                          static_cast<std::size_t>(vocabulary_)};
      const int position = rows_[row].position + device::resolved(rows_[row].shift, drawn()) + later;
      const int token = static_cast<int*>(tokens.data)[row] =
          rows_[row].forced >= 0 ? rows_[row].forced
                                 : task.draw.choose(whole_ ? adjusted(raw, row) : raw, position, 0);
      if (!whole_ || !likeliest_of(row) || token == ops::no_token) continue;
      const ops::LogProbs all{raw};
      log_probs_[row] = {static_cast<float>(all.of(token))};
      for (const int other : all.likeliest(*likeliest_of(row))) {
        if (other != ops::no_token) log_probs_[row].likeliest.emplace_back(other, all.of(other));
      }
    }
  }

  std::span<const float> adjusted(std::span<const float> raw, int row) {
    const Task& task = *owners_[row];
    std::vector<int> counts(vocabulary_);
    const auto count = [&](int token) { counts[token] = std::max(counts[token], 0) + 1; };
    for (const int token : prompt_of(task)) counts[token] = -1;
    std::ranges::for_each(task.generated, count);
    for (int i = 0; i < rows_[row].earlier; ++i)
      count(std::max(device::resolved(task.drafts[i], drawn()), 0));
    adjusted_.assign(raw.begin(), raw.end());
    for (const device::Bias& bias : biases_) adjusted_[bias.token] += bias.row == row ? bias.value : 0;
    for (int token = 0; token < vocabulary_; ++token) {
      const bool allowed = masks_[row].empty() || (masks_[row][token / 32] >> token % 32 & 1U) != 0;
      adjusted_[token] = allowed ? task.penalties.applied(adjusted_[token], counts[token]) : -HUGE_VALF;
    }
    return adjusted_;
  }

  void verify() override {
    for (int row = 0; row < std::ssize(rows_); ++row) {
      if (rows_[row].earlier == 0) device::verify(rows_.data(), row, drawn(), pitch(), report_.data());
    }
  }

  std::span<const int> report() override { return report_; }

  bool whole_ = true;
  std::vector<std::vector<std::uint32_t>> masks_;
  std::vector<float> adjusted_;
  std::vector<TokenLogProbs> log_probs_;
  std::vector<int> report_;
};

}  // namespace

std::unique_ptr<BatchSampler> reference_sampler(const Runner& runner, int vocabulary) {
  return std::make_unique<ReferenceSampler>(runner, vocabulary);
}

}  // namespace kjit::models
