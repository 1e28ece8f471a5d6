#include <kjit/quant/gptq.hpp>

#include <mutex>

#include "core/fail.hpp"
#include "ops/quant/packed_state.hpp"
#include "ops/quant/repack.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"
#include "quant/rounder.hpp"
#include "runtime/compiler_state.hpp"
#include "runtime/resource.hpp"

namespace kjit::quant {
namespace {

PackedWeights pack(const Compiler& compiler, const Stream& stream, const ops::PackedShape& shape,
                   const Rounded& rounded) {
  using detail::PackedState;
  PackedState packed{shape, context_of(compiler, "gptq").pool(), stream};
  const auto send = [&](PackedState::Tensor tensor, const auto& values) {
    stream.copy(packed.bytes(tensor).data(), values.data(), packed.bytes(tensor).size());
  };
  send(PackedState::scales, shape.pack_scales(rounded.scales.to_host(stream), rounded.row_scales));
  send(PackedState::zeros, shape.pack_zeros(rounded.zeros.to_host(stream)));
  const device::StoredValues values{.fields = device::Fields::of_bytes(shape.inputs),
                                    .rows = shape.rows(),
                                    .words = reinterpret_cast<const unsigned*>(rounded.integers.data())};
  ops::repack(compiler, stream, shape, {&values, 1}, nullptr, packed.view(PackedState::words).data);
  return std::move(packed).finish();
}

}  // namespace

struct Gptq::State {
  explicit State(Compiler given) : compiler{std::move(given)} {}

  Compiler compiler;
  Context context = context_of(compiler, "gptq: it");
  Solver solver{context};
  std::mutex mutex;
};

Gptq::Gptq(const Compiler& compiler) : state_{std::make_shared<State>(compiler)} {}

GptqResult Gptq::quantize(const Stream& stream, const ConstTensorView& weight, const GramAccumulator& gram,
                          const WeightFormat& format) const {
  const ops::PackedShape shape = blaming("gptq", [&] {
    const std::int64_t outputs = ops::TensorChecker::extent("weight", weight, 0);
    ops::TensorChecker{state_->context.device().ordinal, weight.dtype}.require("weight", weight,
                                                                               {outputs, gram.columns()});
    ops::require_dtype("weight", weight.dtype);
    if (state_of(stream).capturing()) fail("it waits for the GPU, so it cannot be captured");
    if (ops::scales_of(format) == ops::ScaleKind::block)
      fail("group_size: FP8 needs 0, one scale a row; got {}", format.group_size);
    return ops::PackedShape::of_rows(format, outputs, gram.columns());
  });
  const std::scoped_lock lock{state_->mutex};
  const Rounder rounder{state_->compiler,
                        state_->solver,
                        stream,
                        gram,
                        shape,
                        weight.dtype,
                        format.zero_points || format.fp4 ? Method::refined : Method::published};
  return {pack(state_->compiler, stream, shape, rounder.round(weight)), rounder.damping()};
}

}  // namespace kjit::quant
