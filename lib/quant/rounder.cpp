#include "quant/rounder.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "jit/embedded.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::quant {
namespace {

constexpr int panel = device::gptq_panel;
constexpr int threads = device::gptq_threads;
constexpr std::array dampings{0.01, 0.1, 1.0, 10.0};
constexpr float pull_share = 0.5F;  // all of it fits the calibration text too well

Program program_for(const ops::PackedShape& shape, DType weight, Method method) {
  Config config;
  shape.configure(config);
  return jit::embedded_program("kjit/quant/gptq.cuh",
                               config.set("Weight", weight).set("searched", method == Method::refined));
}

LaunchConfig a_warp_a_row(int rows, int across = 1) {
  return {.grid = {ceil_div(rows, threads / 32), across}, .block = threads};
}

}  // namespace

Rounder::Rounder(const Compiler& compiler, const Solver& solver, const Stream& stream,
                 const GramAccumulator& gram, const ops::PackedShape& shape, DType weight_dtype,
                 Method method)
    : module_{compiler.compile(program_for(shape, weight_dtype, method))},
      solver_{solver},
      stream_{stream},
      pool_{context_of(compiler, "gptq").pool()},
      device_{context_of(compiler, "gptq").device().ordinal},
      shape_{shape},
      method_{method},
      params_{shape.inputs, round_up(shape.inputs, panel)},
      order_{allocate<int>(shape.inputs)},
      factor_{allocate<float>({params_.padded, params_.padded})},
      inverses_{allocate<float>({params_.padded, panel})},
      importance_{allocate<float>(shape.inputs)} {
  params_ = {params_.columns, params_.padded,   order_.data(),
             factor_.data(),  inverses_.data(), importance_.data()};
  for (const double damping : dampings) {
    damping_ = damping;
    if (!try_to_factor(gram)) continue;
    if (damping != dampings[0])
      log::warn("gptq: H could not be factored with a damping of {}, so it was raised to {}", dampings[0],
                damping);
    return;
  }
  fail("gptq: H is far from positive definite: even a damping of {} does not mend it", dampings.back());
}

std::vector<float> Rounder::diagonal_of(const float* matrix) const {
  auto diagonal = allocate<float>(params_.padded);
  module_.kernel("gptq_diagonal")
      .launch(stream_, {.grid = ceil_div(params_.padded, threads), .block = threads}, params_, matrix,
              diagonal.data());
  return diagonal.to_host(stream_);
}

/// 2:4 chooses among four neighbours, so those stay together.
std::vector<int> Rounder::order_by(const std::vector<float>& diagonal) const {
  std::vector<int> order(shape_.inputs);
  std::iota(order.begin(), order.end(), 0);
  const int together = shape_.layout.sparse ? 4 : 1;
  const auto weight = [&](int input) {
    const auto first = diagonal.begin() + input / together * together;
    return std::accumulate(first, first + together, 0.0);
  };
  if (method_ == Method::refined) std::ranges::stable_sort(order, std::greater{}, weight);
  return order;
}

bool Rounder::try_to_factor(const GramAccumulator& gram) {
  const int columns = params_.columns;
  const int padded = params_.padded;
  auto unordered = allocate<float>({method_ == Method::refined ? padded : 0, padded});
  float* h = method_ == Method::refined ? unordered.data() : factor_.data();
  gram.read(stream_, TensorView{h, DType::f32, device_, {columns, columns}, {padded, 1}});
  std::vector<float> diagonal = diagonal_of(h);
  diagonal.resize(columns);
  if (const auto bad = std::ranges::find_if_not(diagonal, [](float value) { return std::isfinite(value); });
      bad != diagonal.end())
    fail("gptq: row {} of H is not finite", bad - diagonal.begin());
  mean_ = static_cast<float>(std::accumulate(diagonal.begin(), diagonal.end(), 0.0) / columns);
  if (mean_ <= 0)
    fail("gptq: H's mean diagonal is {}; add the layer's inputs to the accumulator first", mean_);
  const std::vector<int> order = order_by(diagonal);
  order_.upload(stream_, order);

  auto flag = allocate<int>(1);
  flag.upload(stream_, {&columns, 1});
  module_.kernel("gptq_prepare")
      .launch(stream_, {.grid = padded / 2, .block = threads}, params_, h, mean_,
              static_cast<float>(damping_), flag.data());
  if (const int row = flag.to_host(stream_)[0]; row < columns) fail("gptq: row {} of H is not finite", row);
  if (!solver_.factor(stream_, factor_.data(), padded)) return false;
  stream_.fill(flag.data(), std::byte{0}, sizeof(int));
  module_.kernel("gptq_invert")
      .launch(stream_, {.grid = padded / panel, .block = panel}, params_, flag.data());

  // An error costs its square times that of its pivot, once the later columns have made up for it.
  const std::vector<float> pivots = diagonal_of(factor_.data());
  for (int column = 0; column < columns; ++column)
    diagonal[order[column]] = pivots[padded - 1 - column] * pivots[padded - 1 - column];
  importance_.upload(stream_, diagonal);
  return flag.to_host(stream_)[0] == 0;
}

/// By least squares, under H's damping.
void Rounder::shift_weights(const device::GptqParams& p, const Pull& pull) const {
  const LaunchConfig a_block_a_row{.grid = p.rows, .block = threads};
  const Solver::Columns carried{p.carried, p.rows, p.padded};
  if (pull.of_inputs != nullptr) {
    module_.kernel("gptq_widen").launch(stream_, a_block_a_row, p);
    solver_.multiply(stream_, {pull.of_inputs, p.columns, p.columns}, carried, p.columns,
                     {p.shift, p.rows, p.columns}, false);
  }
  module_.kernel("gptq_order_shift").launch(stream_, a_block_a_row, p, pull_share / mean_);
  solver_.solve(stream_, p.factor, p.padded, carried);
  module_.kernel("gptq_restore_shift").launch(stream_, a_block_a_row, p);
}

/// Gives their largest magnitude.
float Rounder::check_weights(const device::GptqParams& p) const {
  module_.kernel("gptq_largest").launch(stream_, a_warp_a_row(p.rows), p);
  std::vector<float> largest(p.rows);
  stream_.copy(largest.data(), p.largest, largest.size() * sizeof(float));
  stream_.synchronize();
  const auto bad =
      std::ranges::find_if_not(largest, [&](float size) { return size <= shape_.largest_weight(); });
  if (bad == largest.end()) return std::ranges::max(largest);
  fail("gptq: weight: row {}: expected magnitudes of at most {} for {}, got {}", bad - largest.begin(),
       shape_.largest_weight(), to_string(shape_.scale_dtype()), *bad);
}

device::GptqParams Rounder::params_for(const ConstTensorView& weight) const {
  device::GptqParams p = params_;
  p.weight = const_cast<void*>(weight.data);
  p.weight_stride = weight.strides[0];
  p.rows = static_cast<int>(weight.shape[0]);
  return p;
}

float Rounder::largest_in(const ConstTensorView& weight) const {
  if (shape_.layout.own_scales_bytes() == 0) return 0;
  device::GptqParams p = params_for(weight);
  auto largest = allocate<float>(p.rows);
  p.largest = largest.data();
  return check_weights(p);
}

Rounded Rounder::run(const ConstTensorView& weight, bool overwrites, const Pull& pull,
                     float largest_weight) const {
  device::GptqParams p = params_for(weight);
  p.row_scale = ops::row_scale_for(largest_weight);
  p.overwrites = overwrites;
  auto shift = allocate<float>({pull.of_inputs != nullptr ? p.rows : 0, p.columns});
  auto largest = allocate<float>(p.rows);
  auto carried = allocate<float>({p.rows, p.padded});
  auto errors = allocate<float>({p.rows, panel});
  Rounded rounded{allocate<std::int8_t>(weight.shape), allocate<float>({p.rows, shape_.groups()}),
                  allocate<std::int8_t>({shape_.format.zero_points ? p.rows : 0, shape_.groups()})};
  if (shape_.layout.own_scales_bytes() > 0) rounded.row_scales.assign(p.rows, p.row_scale);
  p.shift = pull.of_inputs != nullptr ? shift.data() : pull.of_outputs;
  p.largest = largest.data();
  p.carried = carried.data();
  p.errors = errors.data();
  p.integers = rounded.integers.data();
  p.scales = rounded.scales.data();
  p.zeros = rounded.zeros.data();

  if (p.shift != nullptr) shift_weights(p, pull);
  check_weights(p);
  if (method_ == Method::refined)
    module_.kernel("gptq_search").launch(stream_, a_warp_a_row(p.rows, shape_.groups()), p);
  const Kernel round_panel = module_.kernel("gptq_round");
  for (int index = 0; index < p.padded / panel; ++index) {
    round_panel.launch(stream_, a_warp_a_row(p.rows), p, index);
    const int later = p.padded - (index + 1) * panel;
    if (later == 0) break;
    solver_.multiply(stream_, {p.factor + later, later, p.padded}, {p.errors, p.rows, panel}, panel,
                     {p.carried, p.rows, p.padded}, index > 0);
  }
  return rounded;
}

}  // namespace kjit::quant
