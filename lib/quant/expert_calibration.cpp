#include "quant/expert_calibration.hpp"

#include <numeric>

#include "jit/embedded.hpp"
#include "ops/matrix/epilogue.hpp"

namespace kjit::quant {
namespace {

/// Some rows of a weight.
struct Matrix {
  TensorView values;
  std::span<const models::Source::Part> parts;
};

struct Mlp {
  Matrix expand;
  Matrix contract;
  TensorView bias{};  // of the first
};

class ExpertCalibration {
 public:
  ExpertCalibration(const PartRounder& rounder, Block& block, const models::Moe& step, std::int64_t tokens)
      : rounder_{rounder}, block_{block}, step_{step} {
    arena_.add(x_, DType::bf16, {tokens, hidden_});
    arena_.add(rows_, DType::i32, {Samples::batch_tokens});
    arena_.add(gathered_, DType::bf16, {Samples::batch_tokens, hidden_});
    arena_.add(inner_, DType::bf16,
               {Samples::batch_tokens, std::max(step.width, step.shared ? step.shared->expand.outputs : 0)});
    arena_.allocate("the experts' inputs");
  }

  /// Keeps the block's x, and gives each expert's tokens.
  std::vector<std::vector<int>> route(const models::Step& step, const models::ComposedPlan::Mix& how,
                                      const Samples& samples, const TensorView& hidden) {
    std::vector<std::vector<int>> tokens(step_.routing.experts);
    for (const Samples::Batch& batch : samples.calibration) {
      const std::int64_t end = batch.first + batch.tokens;
      const TensorView x = block_.normalized(batch, hidden.slice(0, batch.first, end), &step);
      stream_.copy(x_.slice(0, batch.first, end).data, x.data, models::bytes_of(x));
      const TensorView on_gpu = block_.chain.route(how);
      std::vector<int> chosen(on_gpu.shape.elements());
      stream_.copy(chosen.data(), on_gpu.data, models::bytes_of(on_gpu));
      stream_.synchronize();
      for (std::size_t i = 0; i < chosen.size(); ++i)
        tokens[chosen[i]].push_back(static_cast<int>(batch.first + i / step_.routing.top_k));
    }
    return tokens;
  }

  Matrix matrix_of(const models::Weight& weight, int index = 0) const {
    const std::int64_t rows = weight->shape[0] / weight->stack;
    return {block_.weights[weight].slice(0, index * rows, (index + 1) * rows), weight->parts_of(index)};
  }

  /// The second layer is rounded on what the rounded first one gives.
  void round(const Mlp& mlp, std::span<const int> tokens) const {
    const auto width = static_cast<int>(mlp.contract.values.shape[1]);
    GramAccumulator of_x{rounder_.compiler, stream_, hidden_};
    for_each_batch(tokens, [&](const TensorView& x) { of_x.add(stream_, x); });
    rounder_.add_other_ranks(of_x);
    rounder_.round(mlp.expand.values, mlp.expand.parts, of_x);

    LinearSpec spec{.in_features = hidden_, .out_features = width, .bias = static_cast<bool>(mlp.bias)};
    models::set_activation(spec, step_.gate, step_.change);
    const auto expand = Linear::compile(rounder_.compiler, spec);
    GramAccumulator of_inner{rounder_.compiler, stream_, width};
    for_each_batch(tokens, [&](const TensorView& x) {
      const TensorView inner = models::shaped(inner_, {x.shape[0], width});
      expand.execute(stream_, {x, mlp.expand.values, inner, mlp.bias});
      of_inner.add(stream_, inner);
    });
    rounder_.add_other_ranks(of_inner);
    rounder_.round(mlp.contract.values, mlp.contract.parts, of_inner);
  }

  /// With the identity for H, no column makes up for another.
  void round_to_nearest(const Matrix& matrix) {
    const std::int64_t inputs = matrix.values.shape[1];
    const auto [found, is_new] =
        identities_.try_emplace(inputs, rounder_.compiler, stream_, static_cast<int>(inputs));
    if (is_new) {
      std::vector<bf16> identity(inputs * inputs, bf16{0.0F});
      for (std::int64_t i = 0; i < inputs; ++i) identity[i * inputs + i] = bf16{1.0F};
      found->second.add(stream_, {identity.data(), DType::bf16, host_device, {inputs, inputs}});
    }
    rounder_.round(matrix.values, matrix.parts, found->second);
  }

 private:
  void for_each_batch(std::span<const int> tokens, const auto& use) const {
    for (std::size_t first = 0; first < tokens.size(); first += Samples::batch_tokens) {
      const auto count = std::min<std::int64_t>(Samples::batch_tokens, std::ssize(tokens.subspan(first)));
      stream_.copy(rows_.data, &tokens[first], count * sizeof(int));
      gather_.launch(stream_, {.grid = count, .block = 256}, x_.data, rows_.data, gathered_.data,
                     hidden_ / 8);
      use(gathered_.slice(0, 0, count));
    }
  }

  const PartRounder& rounder_;
  Block& block_;
  const models::Moe& step_;
  const Stream& stream_ = rounder_.stream;
  int hidden_ = step_.inputs();
  Kernel gather_ =
      rounder_.compiler.compile(jit::embedded_program("kjit/quant/streams.cuh")).kernel("gather_rows");
  models::Arena arena_{block_.arena.context, stream_};
  TensorView x_;
  TensorView rows_;
  TensorView gathered_;
  TensorView inner_;
  std::map<std::int64_t, GramAccumulator> identities_;
};

}  // namespace

std::vector<int> calibrate_experts(const PartRounder& rounder, Block& block, const models::Step& wired,
                                   const models::ComposedPlan::Mix& how, const Samples& samples,
                                   const TensorView& hidden) {
  const models::Moe& step = how.step;
  ExpertCalibration calibration{rounder, block, step, samples.calibration_tokens};
  const std::vector<std::vector<int>> tokens = calibration.route(wired, how, samples, hidden);
  std::vector<int> seldom;
  for (int expert = 0; expert < step.routing.experts && rounder.writer.shape_of(step.down->parts[0]);
       ++expert) {
    Mlp mlp{calibration.matrix_of(step.gate_up, expert), calibration.matrix_of(step.down, expert)};
    if (const std::int64_t rows = mlp.expand.values.shape[0]; step.gate_up_bias)
      mlp.bias = block.weights[step.gate_up_bias].slice(0, expert * rows, (expert + 1) * rows);
    if (rounder.total_over_ranks(std::ssize(tokens[expert])) >= step.inputs()) {
      calibration.round(mlp, tokens[expert]);
      continue;
    }
    seldom.push_back(expert);
    calibration.round_to_nearest(mlp.expand);
    calibration.round_to_nearest(mlp.contract);
  }
  if (const auto& shared = step.shared) {
    std::vector<int> all(samples.calibration_tokens);
    std::iota(all.begin(), all.end(), 0);
    calibration.round({calibration.matrix_of(shared->expand.slabs[0]),
                       calibration.matrix_of(shared->contract.slabs[0]), block.weights[shared->expand.bias]},
                      all);
  }
  return seldom;
}

}  // namespace kjit::quant
