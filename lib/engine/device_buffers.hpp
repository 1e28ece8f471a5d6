#pragma once

#include <fmt/core.h>

#include "engine/device_weights.hpp"
#include "engine/engine.hpp"
#include "kv_cache/device_storage.hpp"

namespace kjit::models {

class DeviceBuffers final : public Buffers {
 public:
  DeviceBuffers(const ModelConfig& its_config, const DeviceWeights& its_weights,
                const CacheLayout& its_layout, const Stream& stream, const DeviceBuffers* owner)
      : config{its_config},
        weights{its_weights},
        layout{its_layout},
        arena{weights.context(), stream},
        storage{arena, config, layout, owner != nullptr ? &owner->storage : nullptr} {
    arena.add(drawn, DType::i32, {static_cast<int>(device::Drawn::count), layout.rows});
    arena.add(hidden_states, DType::bf16, {layout.taps.size(), round_up(layout.chunk, 8), config.hidden});
    arena.add(step.features, DType::bf16, {layout.rows, config.hidden});
    arena.add(step.logits, DType::f32, {layout.rows, padded_rows(config.vocabulary)});
    arena.allocate(fmt::format("the logits of {} sequences", layout.sequences));
  }

  ConstTensorView begin_batch(int logit_rows) override {
    Rows rows{shaped(step.features, {logit_rows, config.hidden}),
              shaped(step.logits, {logit_rows, step.logits.shape[1]})};
    if (logit_rows > layout.rows) {
      const std::int64_t bytes = bytes_of(rows.logits) + bytes_of(rows.features);
      if (std::cmp_less(more_rows_.size(), bytes))
        more_rows_ = arena.buffer(bytes, fmt::format("{} rows of logits", logit_rows));
      rows.logits.data = more_rows_.data();
      rows.features.data = more_rows_.data() + bytes_of(rows.logits);
    }
    batch = rows;
    completion = {};
    return rows.logits.slice(1, 0, config.vocabulary);
  }

  void prepare(const Pass& pass) override { storage.prepare(pass); }

  void complete_logits() {
    if (completion) std::exchange(completion, {})();
  }

  struct Rows {
    TensorView features;  // the head's inputs
    TensorView logits;    // with their padding
  };

  const ModelConfig& config;
  const DeviceWeights& weights;
  const CacheLayout& layout;
  Arena arena;
  const DeviceStorage storage;
  Rows step;                         // room for the layout's rows
  Rows batch;                        // of the latest `begin_batch`
  std::function<void()> completion;  // queues its logits, if a greedy pass has left only their argmax true

 private:
  Buffer<std::byte> more_rows_;
};

}  // namespace kjit::models
