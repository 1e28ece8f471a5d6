// The optional part of kjit. It loads cuBLAS and cuSOLVER when it is first used, and nothing else needs them.
#pragma once

#include <memory>

#include <kjit/ops/gram_accumulator.hpp>
#include <kjit/ops/packed_weights.hpp>

namespace kjit::quant {

struct GptqResult {
  PackedWeights weights;  ///< On the GPU.
  double damping;  ///< As a share of H's mean diagonal: 0.01, unless H could not be factored with that.
};

/// Rounds a layer's weights column by column, and lets the later columns make up for each error on the
/// calibration inputs. For 2:4 it chooses what to prune as it goes, as SparseGPT does.
///
/// Keep one for all layers. Copies share their state, and threads take turns.
class KJIT_API Gptq {
 public:
  /// Throws Unavailable if a library is missing.
  explicit Gptq(const Compiler& compiler);

  /// `weight` is [out_features, in_features] of bf16, f16 or f32 on the GPU, and `gram` has seen the layer's
  /// inputs. Neither is changed. It waits for the stream, in whose order the result is later freed.
  GptqResult quantize(const Stream& stream, const ConstTensorView& weight, const GramAccumulator& gram,
                      const WeightFormat& format = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kjit::quant
