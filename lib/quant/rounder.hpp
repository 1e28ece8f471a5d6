// GPTQ for the weights that read one set of inputs. kernels_src/quant/gptq.cuh has the mathematics.
#pragma once

#include <kjit/ops/gram_accumulator.hpp>

#include "kernels_src/quant/gptq_params.h"
#include "ops/quant/packed_shape.hpp"
#include "quant/solver.hpp"

namespace kjit::quant {

/// `refined` takes the columns by their weight in H, on grids that a search has fixed beforehand.
enum class Method { published, refined };

/// What draws weights away from their own values, towards making up for earlier layers' errors. With x the
/// inputs that H has seen, it is one of the two sums over tokens.
struct Pull {
  float* of_outputs = nullptr;  // (what each output lacks) xᵀ: [rows, inputs], which is used up
  float* of_inputs = nullptr;   // x (what each input lacks)ᵀ: [inputs, inputs]
};

/// Row by row, on the GPU.
struct Rounded {
  Buffer<std::int8_t> integers;
  Buffer<float> scales;
  Buffer<std::int8_t> zeros;
  std::vector<float> row_scales{};  // on the host
};

class Rounder {
 public:
  /// Factors H. The shape gives the format and the inputs.
  Rounder(const Compiler& compiler, const Solver& solver, const Stream& stream, const GramAccumulator& gram,
          const ops::PackedShape& shape, DType weight_dtype, Method method);

  double damping() const { return damping_; }

  /// Its largest magnitude, if the format goes by that.
  float largest_in(const ConstTensorView& weight) const;

  Rounded round(const ConstTensorView& weight) const { return run(weight, false, {}, largest_in(weight)); }

  /// The weight becomes what it is rounded to. `largest` is of all that other engines would fuse it with.
  Rounded round_in_place(const TensorView& weight, const Pull& pull, float largest) const {
    return run(weight, true, pull, largest);
  }

 private:
  template <class T>
  Buffer<T> allocate(const Dims& shape) const {
    return pool_.allocate<T>(stream_, shape);
  }

  std::vector<float> diagonal_of(const float* matrix) const;
  std::vector<int> order_by(const std::vector<float>& diagonal) const;
  bool try_to_factor(const GramAccumulator& gram);
  void shift_weights(const device::GptqParams& p, const Pull& pull) const;
  device::GptqParams params_for(const ConstTensorView& weight) const;
  float check_weights(const device::GptqParams& p) const;
  Rounded run(const ConstTensorView& weight, bool overwrites, const Pull& pull, float largest_weight) const;

  Module module_;
  const Solver& solver_;
  const Stream& stream_;
  Pool pool_;
  int device_;
  ops::PackedShape shape_;
  Method method_;
  device::GptqParams params_;
  double damping_ = 0;
  float mean_ = 0;  // of H's diagonal
  Buffer<int> order_;
  Buffer<float> factor_;
  Buffer<float> inverses_;
  Buffer<float> importance_;
};

}  // namespace kjit::quant
