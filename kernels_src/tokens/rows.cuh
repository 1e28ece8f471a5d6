// A row's logits as the draw sees them, and its settings.
#pragma once

#include "../common/fast_math.cuh"
#include "sample_params.h"

namespace kjit::device {

inline float impossible() { return __int_as_float(0xff800000); }

class RowLogits {
 public:
  /// As they came.
  static RowLogits raw(const SampleParams& p, i64 row) {
    return RowLogits{p.logits.row<const Config::Element>(row, 0)};
  }

  static RowLogits adjusted(const SampleParams& p, i64 row) {
    RowLogits own = raw(p, row);
    if (!Config::random) return own;
    if (p.mask.data != nullptr) own.mask_ = p.mask.row<const u32>(row, 0);
    if (p.counts.data == nullptr) return own;
    own.repetition_ = p.repetition_penalties[row] > 0 ? p.repetition_penalties[row] : 1;
    own.inverse_repetition_ = __frcp_rn(own.repetition_);
    own.presence_ = p.presence_penalties[row];
    own.frequency_ = p.frequency_penalties[row];
    if (own.repetition_ != 1 || own.presence_ != 0 || own.frequency_ != 0)
      own.counts_ = p.counts.row<const int>(row, 0);
    return own;
  }

  /// Those of `Count` tokens, `stride` apart. A token past the vocabulary is impossible.
  template <int Count>
  Array<float, Count> load(int first, int stride) const {
    const auto token = [&](int i) { return min(first + i * stride, Config::vocabulary - 1); };
    Array<float, Count> logits;
#pragma unroll
    for (int i = 0; i < Count; ++i) logits[i] = to_float(logits_[token(i)]);
    if (counts_ != nullptr) {
      Array<int, Count> counts;
#pragma unroll
      for (int i = 0; i < Count; ++i) counts[i] = counts_[token(i)];
#pragma unroll
      for (int i = 0; i < Count; ++i)
        logits[i] = counts[i] == 0 ? logits[i] : penalized(logits[i], counts[i]);
    }
    if (mask_ != nullptr) {
#pragma unroll
      for (int i = 0; i < Count; ++i)
        logits[i] = (mask_[token(i) / 32] >> token(i) % 32 & 1) != 0 ? logits[i] : impossible();
    }
#pragma unroll
    for (int i = 0; i < Count; ++i)
      logits[i] = first + i * stride < Config::vocabulary ? logits[i] : impossible();
    return logits;
  }

  float operator[](int token) const { return load<1>(token, 0)[0]; }

 private:
  explicit RowLogits(const Config::Element* logits) : logits_{logits} {}

  /// Each rounding is spelt out, since two kernels must agree on it.
  float penalized(float logit, int count) const {
    logit = __fmul_rn(logit, logit > 0 ? inverse_repetition_ : repetition_);
    return count < 0 ? logit : __fsub_rn(__fmaf_rn(-frequency_, count, logit), presence_);
  }

  const Config::Element* logits_;
  const u32* mask_ = nullptr;
  const int* counts_ = nullptr;
  float repetition_ = 1;
  float inverse_repetition_ = 1;
  float presence_ = 0;
  float frequency_ = 0;
};

/// The host cannot check what tensors hold, so each value out of range has a meaning.
struct RowDraw {
  RowDraw(const SampleParams& p, i64 row) : inverse_temperature{Config::random ? p.temperatures[row] : 0} {
    if (p.temperatures.data != nullptr)
      inverse_temperature = inverse_temperature >= 1e-6F ? __frcp_rn(fminf(inverse_temperature, 1e6F)) : 0;
    const i64 count = p.top_ks.data != nullptr ? p.top_ks[row] : p.top_k;
    top_k = count > 0 && count < Config::vocabulary ? count : 0;
    top_p = p.top_ps[row] < 1 ? fmaxf(p.top_ps[row], 0) : 1;
    if (p.seeds.data == nullptr) {
      noise = {p.seed, p.positions[row], row};
    } else {
      noise = {p.seeds[row], p.positions.offsets.data != nullptr ? p.positions[row] : p.positions.start, 0};
    }
  }

  bool is_greedy() const { return inverse_temperature == 0; }

  /// The highest of these is a draw from the softmax.
  float score(float logit, int token) const {
    return logit * inverse_temperature - logf(-log1pf(-uniform_of(token)));
  }

  /// The same within `tolerance`, for a third of the work.
  float rough_score(float logit, int token) const {
    const float u = uniform_of(token);
    return logit * inverse_temperature -
           ln_2 * fast_log2(u < 0x1p-7F ? u + 0.5F * u * u : -ln_2 * fast_log2(1 - u));
  }
  static float tolerance(float score) { return 0x1p-9F + 0x1p-20F * fabsf(score); }

  float inverse_temperature;
  int top_k;
  float top_p;
  Noise noise{0, 0, 0};

 private:
  float uniform_of(int token) const { return fminf((noise[token] + 0.5F) * 0x1p-32F, 0x1.fffffep-1F); }
};

}  // namespace kjit::device
