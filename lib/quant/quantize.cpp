#include <kjit/quant/quantize.hpp>

#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/parallel.hpp"
#include "core/text.hpp"
#include "model/tensor_parallel/ranks_state.hpp"
#include "model/tensor_parallel/split.hpp"
#include "ops/quant/packing.hpp"
#include "quant/calibration.hpp"

namespace kjit::quant {
namespace {

models::Recipe recipe_of(const QuantizeOptions& options) {
  return {options.format, options.group_size, options.head};
}

bool writes(const QuantizeOptions& options) { return !options.ranks || options.ranks->rank() == 0; }

models::Checkpoint open(const fs::path& model, const std::vector<std::vector<int>>& calibration,
                        const QuantizeOptions& options) {
  if (!options.ranks) {
    models::Checkpoint checkpoint{model};
    checkpoint.warn_of_unused(checkpoint.config());
    return checkpoint;
  }
  std::string tokens;
  for (const std::vector<int>& sequence : calibration) tokens += fmt::format("{};", fmt::join(sequence, ","));
  state_of(*options.ranks)
      .require_same({{"the calibration's tokens", tokens},
                     {"the format", fmt::format("{} {} {}", options.format, options.group_size.value_or(-2),
                                                options.head.value_or(""))}});
  return models::open_together(model, *options.ranks, true);
}

struct Squares {
  Squares operator+(const Squares& other) const {
    return {of_weights + other.of_weights, of_errors + other.of_errors};
  }

  double of_weights = 0;
  double of_errors = 0;
};

Squares squares_of(const ops::PackedShape& shape, const std::vector<float>& weights,
                   const ops::LooseWeights& rounded) {
  std::vector<Squares> rows(shape.rows());
  parallel_for(rows.size(), [&](std::size_t row) {
    Squares sums;
    for (int input = 0; input < shape.inputs; ++input) {
      const std::size_t place = row * shape.inputs + input;
      const std::size_t grid = row * shape.groups() + shape.layout.group_of(input);
      const double number = ops::number_of(rounded.integers[place], shape.layout.type) -
                            (rounded.zeros.empty() ? 0 : rounded.zeros[grid]);
      const double weight = weights[place];
      const double error =
          weight - number * rounded.scales[grid] * (rounded.row_scales.empty() ? 1 : rounded.row_scales[row]);
      sums = sums + Squares{weight * weight, error * error};
    }
    rows[row] = sums;
  });
  return std::reduce(rows.begin(), rows.end());
}

/// Of one matrix, whose parts other engines fuse. The weights of `stored` are written as those of `parts`.
Squares round_to_nearest(const models::Checkpoint& checkpoint, std::span<const models::Source::Part> stored,
                         std::span<const models::Source::Part> parts, ModelWriter& writer) {
  const auto read = [&](std::size_t i) { return checkpoint.read_floats({{stored[i]}, stored[i].shape}); };
  float largest = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (const auto shape = writer.shape_of(parts[i]); !shape || shape->layout.own_scales_bytes() == 0)
      continue;
    for (const float weight : read(i)) largest = std::max(largest, std::abs(weight));
  }
  Squares squares;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    check_interrupt();
    const auto shape = writer.shape_of(parts[i]);
    if (!shape) continue;
    const std::vector<float> weights = read(i);
    auto rounded = blaming(quote(parts[i].name), [&] {
      return ops::round_to_nearest(*shape, {weights.data(), DType::f32, host_device, parts[i].shape},
                                   largest);
    });
    squares = squares + squares_of(*shape, weights, rounded);
    writer.add(parts[i], [own = std::move(rounded)]() mutable { return std::move(own); });
  }
  return squares;
}

}  // namespace

QuantizeSummary quantize(const fs::path& model, const fs::path& out, const QuantizeOptions& options) {
  if (!writes(options)) return {};
  const models::Checkpoint checkpoint{model};
  const models::ModelConfig& config = checkpoint.config();
  ModelWriter writer{model, checkpoint, out, recipe_of(options)};
  checkpoint.warn_of_unused(config);
  QuantizeSummary summary;
  for (const models::Layer& layer : config.layers) {
    Squares squares;
    for (const models::Step& step : layer) {
      for (const models::Weight& matrix : models::matrices_of(step)) {
        for (int i = 0; i < matrix->stack; ++i)
          squares = squares + round_to_nearest(checkpoint, matrix->parts_of(i), matrix->parts_of(i), writer);
      }
    }
    summary.layer_errors.push_back(
        squares.of_errors == 0 ? 0 : std::sqrt(squares.of_errors / squares.of_weights));
    if (options.progress)
      options.progress(static_cast<int>(summary.layer_errors.size()), static_cast<int>(config.layers.size()));
  }
  round_to_nearest(checkpoint, config.head.weight->parts, {&writer.head(), 1}, writer);
  writer.finish();
  return summary;
}

QuantizeSummary quantize(const Compiler& compiler, const fs::path& model, const fs::path& out,
                         const std::vector<std::vector<int>>& calibration, const QuantizeOptions& options) {
  const models::Checkpoint checkpoint = open(model, calibration, options);
  const Samples samples =
      options.ranks ? Samples{checkpoint.config(), calibration, options.ranks->rank(), options.ranks->count()}
                    : Samples{checkpoint.config(), calibration};
  ModelWriter writer{model, checkpoint, out, recipe_of(options), writes(options)};
  QuantizeSummary summary = calibrate(compiler, checkpoint, samples, writer, options);
  if (writes(options)) writer.finish();
  return summary;
}

}  // namespace kjit::quant
