#include <kjit/quant/gptq.hpp>

#include <algorithm>
#include <mutex>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "jit/embedded.hpp"
#include "kernels_src/quant/gptq_params.h"
#include "ops/quant/packed_state.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"
#include "quant/solver.hpp"
#include "runtime/compiler_state.hpp"
#include "runtime/resource.hpp"

namespace kjit::quant {
namespace {

constexpr int panel = device::gptq_panel;
constexpr int threads = device::gptq_threads;
constexpr std::array dampings{0.01, 0.1, 1.0, 10.0};

Program program_for(const ops::PackedShape& shape, DType weight) {
  Config config;
  config.set("Weight", weight)
      .set("Element", shape.format.dtype)
      .set("bits", shape.layout.bits)
      .set("sparse", shape.layout.sparse)
      .set("group_size", shape.layout.group_size);
  return jit::embedded_program("kjit/quant/gptq.cuh", std::move(config));
}

/// One layer's run. kernels_src/quant/gptq.cuh has the mathematics.
class Run {
 public:
  Run(Module module, const Solver& solver, const Pool& pool, const Stream& stream,
      const ops::PackedShape& shape, const ConstTensorView& weight)
      : module_{std::move(module)},
        solver_{solver},
        pool_{pool},
        stream_{stream},
        shape_{shape},
        p_{weight.data, weight.strides[0], shape.outputs, shape.inputs, round_up(shape.inputs, panel)} {}

  void check_weights() {
    p_.largest = scratch<float>({p_.rows});
    launch("gptq_largest", a_warp_a_row());
    const std::vector<float> largest = download(p_.largest, p_.rows);
    const auto bad =
        std::ranges::find_if_not(largest, [&](float size) { return size <= shape_.largest_weight(); });
    if (bad == largest.end()) return;
    fail("gptq: weight: row {}: expected magnitudes of at most {} for {}, got {}", bad - largest.begin(),
         shape_.largest_weight(), to_string(shape_.format.dtype), *bad);
  }

  /// Gives the damping that it took.
  double factor(const GramAccumulator& gram) {
    p_.factor = scratch<float>({p_.padded, p_.padded});
    p_.inverses = scratch<float>({p_.padded, panel});
    for (const double damping : dampings) {
      prepare(gram, static_cast<float>(damping));
      if (!solver_.factor(stream_, p_.factor, p_.padded) || !invert_panels()) continue;
      if (damping != dampings[0])
        log::warn("gptq: H could not be factored with a damping of {}, so it was raised to {}", dampings[0],
                  damping);
      return damping;
    }
    fail("gptq: H is far from positive definite: even a damping of {} does not mend it", dampings.back());
  }

  PackedWeights round() {
    detail::PackedState::OnDevice packed{shape_, pool_, stream_};
    const Dims all_integers{shape_.tiles() * device::group_rows, p_.padded};
    p_.carried = scratch<float>({p_.rows, p_.padded});
    p_.errors = scratch<float>({p_.rows, panel});
    p_.integers = scratch<std::int8_t>(all_integers);
    p_.words = packed.words.data();
    p_.scales = packed.scales.data();
    stream_.fill(p_.integers, std::byte{0}, all_integers.elements());
    stream_.fill(p_.scales, std::byte{0}, packed.scales.bytes());

    const Kernel round_panel = module_.kernel("gptq_round");
    for (int index = 0; index < p_.padded / panel; ++index) {
      round_panel.launch(stream_, a_warp_a_row(), p_, index);
      const int later = p_.padded - (index + 1) * panel;
      if (later == 0) break;
      solver_.multiply(stream_, {p_.factor + later, later, p_.padded}, {p_.errors, p_.rows, panel}, panel,
                       {p_.carried, p_.rows, p_.padded}, index > 0);
    }
    launch("gptq_pack", {.grid = {shape_.blocks(), shape_.tiles()}, .block = device::group_threads});
    stream_.synchronize();
    return detail::PackedState{.shape = shape_, .device = std::move(packed)}.finish();
  }

 private:
  void prepare(const GramAccumulator& gram, float damping) {
    const int ordinal = state_of(stream_).context->device().ordinal;
    gram.read(stream_, TensorView{p_.factor, DType::f32, ordinal, {p_.columns, p_.columns}, {p_.padded, 1}});
    auto* sum = scratch<float>({1});
    launch("gptq_mean_diagonal", {.block = threads}, sum);
    const float mean = download(sum, 1)[0];
    if (mean <= 0)
      fail("gptq: H's mean diagonal is {}; add the layer's inputs to the accumulator first", mean);

    auto* bad_row = scratch<int>({1});
    stream_.copy(bad_row, &p_.columns, sizeof(int));
    launch("gptq_prepare", {.grid = p_.padded / 2, .block = threads}, mean, damping, bad_row);
    if (const int row = download(bad_row, 1)[0]; row < p_.columns)
      fail("gptq: row {} of H is not finite", row);
  }

  bool invert_panels() {
    auto* failed = scratch<int>({1});
    stream_.fill(failed, std::byte{0}, sizeof(int));
    launch("gptq_invert", {.grid = p_.padded / panel, .block = panel}, failed);
    return download(failed, 1)[0] == 0;
  }

  template <class T>
  T* scratch(const Dims& shape) {
    return reinterpret_cast<T*>(
        scratch_.emplace_back(pool_.allocate<std::byte>(stream_, {shape.elements(), sizeof(T)})).data());
  }

  template <class T>
  std::vector<T> download(const T* source, std::size_t count) const {
    std::vector<T> values(count);
    stream_.copy(values.data(), source, count * sizeof(T));
    stream_.synchronize();
    return values;
  }

  void launch(std::string_view kernel, const LaunchConfig& config, const auto&... more) const {
    module_.kernel(kernel).launch(stream_, config, p_, more...);
  }

  LaunchConfig a_warp_a_row() const { return {.grid = ceil_div(p_.rows, threads / 32), .block = threads}; }

  Module module_;
  const Solver& solver_;
  const Pool& pool_;
  const Stream& stream_;
  ops::PackedShape shape_;
  device::GptqParams p_;
  std::vector<Buffer<std::byte>> scratch_;
};

}  // namespace

struct Gptq::State {
  explicit State(Compiler given) : compiler{std::move(given)} {}

  Compiler compiler;
  Context context = context_of(compiler, "gptq: it");
  Solver solver{context};
  std::mutex mutex;
};

Gptq::Gptq(const Compiler& compiler) : state_{std::make_shared<State>(compiler)} {}

GptqResult Gptq::quantize(const Stream& stream, const ConstTensorView& weight,
                          const GramAccumulator& gram) const {
  return quantize(stream, weight, gram, ops::unchosen_format());
}

GptqResult Gptq::quantize(const Stream& stream, const ConstTensorView& weight, const GramAccumulator& gram,
                          const WeightFormat& format) const {
  const ops::PackedShape shape = blaming("gptq", [&] {
    const std::int64_t outputs = ops::TensorChecker::extent("weight", weight, 0);
    ops::TensorChecker{state_->context.device().ordinal, weight.dtype}.require("weight", weight,
                                                                               {outputs, gram.columns()});
    ops::require_dtype("weight", weight.dtype);
    if (state_of(stream).capturing()) fail("it waits for the GPU, so it cannot be captured");
    return ops::PackedShape{format, outputs, gram.columns()};
  });
  const std::scoped_lock lock{state_->mutex};
  Run run{state_->compiler.compile(program_for(shape, weight.dtype)),
          state_->solver,
          state_->context.pool(),
          stream,
          shape,
          weight};
  run.check_weights();
  const double damping = run.factor(gram);
  return {run.round(), damping};
}

}  // namespace kjit::quant
