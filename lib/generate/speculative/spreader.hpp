#pragma once

#include "engine/composed/plan.hpp"
#include "engine/model_state.hpp"

namespace kjit::models {

/// Turns a head's logits into those of the target's tokens, in the place of the target's own.
class Spreader {
 public:
  Spreader(const DrafterConfig& config, detail::CacheState& target) : config_{config}, target_{target} {
    const DeviceBuffers* gpu = target.runner.gpu;
    if (gpu == nullptr) return;
    kernel_ = gpu->weights.compiler.compile(tokens_program()).kernel("spread_logits");
    columns_ = gpu->arena.buffer(sizeof(int) * config.rows.size(), "a drafter's tokens");
    first_rows_ = gpu->arena.buffer(sizeof(int) * target.layout.rows, "a drafter's rows");
    place(config.rows, columns_);
  }

  /// From here on a draft takes the row of its guess's first, and so many more.
  void take_rows(std::vector<int> first_rows) {
    place(host_first_rows_ = std::move(first_rows), first_rows_);
  }

  ConstTensorView operator()(const ConstTensorView& logits, const ConstTensorView& added = {},
                             int later = 0) const {
    const int vocabulary = config_.vocabulary(target_.config);
    if (config_.rows.empty() && config_.logit_scale == 1 && !added) return logits;
    const ConstTensorView to =
        target_.runner.buffers->begin_batch(static_cast<int>((added ? added : logits).shape[0]));
    auto* const values = static_cast<float*>(const_cast<void*>(to.data));
    const device::DraftLogits from{static_cast<const float*>(logits.data),
                                   static_cast<const float*>(added.data),
                                   config_.rows.empty() ? nullptr : address_of(config_.rows, columns_),
                                   added ? address_of(host_first_rows_, first_rows_) : nullptr,
                                   later,
                                   logits.strides[0],
                                   static_cast<float>(config_.logit_scale),
                                   -HUGE_VALF};
    if (kernel_) {
      kernel_->launch(target_.runner.gpu->arena.stream,
                      {.grid = {ceil_div(vocabulary, 256), to.shape[0]}, .block = 256, .dependent = true},
                      from, values, vocabulary, to.strides[0]);
      return to;
    }
    for (int row = 0; row < to.shape[0]; ++row) {
      for (int token = 0; token < vocabulary; ++token)
        values[row * to.strides[0] + token] = from.at(row, token);
    }
    return to;
  }

 private:
  void place(const std::vector<int>& values, Buffer<std::byte>& on_gpu) const {
    if (kernel_)
      target_.runner.gpu->arena.stream.copy(on_gpu.data(), values.data(), sizeof(int) * values.size());
  }

  const int* address_of(const std::vector<int>& values, const Buffer<std::byte>& on_gpu) const {
    return kernel_ ? reinterpret_cast<const int*>(on_gpu.data()) : values.data();
  }

  const DrafterConfig& config_;
  detail::CacheState& target_;
  std::optional<Kernel> kernel_;
  Buffer<std::byte> columns_;
  Buffer<std::byte> first_rows_;
  std::vector<int> host_first_rows_;
};

}  // namespace kjit::models
