#include "ops/rowwise/rowwise.hpp"

#include "core/math.hpp"
#include "ops/matrix/product.hpp"
#include "ops/op_impl.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<RowwiseSpec>;

constexpr int max_width = 1 << 24;
constexpr int max_threads = 1024;

void require_variables(const RowwiseSpec& spec) {
  std::vector<std::string_view> taken{"row", "column", "width"};
  taken.insert(taken.end(), reduction_names.begin(), reduction_names.end());
  require_names<RowwiseSpec>("inputs", spec.inputs, taken);
  require_names<RowwiseSpec>("outputs", spec.outputs, taken);
  require_used("inputs", spec.inputs, {spec.body});
  require_used("outputs", spec.outputs, {spec.body});
  if (spec.outputs.size() >= device::max_row_results)
    fail("outputs: there may be {}, got {}", device::max_row_results - 1, spec.outputs.size());
  for (const auto& [name, dtype] : spec.outputs) {
    if (spec.inputs.contains(name)) fail("outputs: {} is among the inputs too", name);
    require_dtype("outputs: " + name, dtype);
  }
}

std::vector<DType> dtypes_of(const TensorTypes& tensors, std::vector<DType> first = {}) {
  for (const auto& tensor : tensors) first.push_back(tensor.second);
  return first;
}

}  // namespace

Self::Plan Self::plan(Spec spec, Arch /*arch*/) {
  require_dtype("dtype", spec.dtype);
  require_range("width", spec.width, 1, max_width);
  spec.body = jit::checked_snippet("body", spec.body);
  if (spec.body.empty()) fail("body is missing");
  require_variables(spec);
  RowBody body{spec};
  for (const auto& [name, dtype] : body.operands)
    require_dtype(fmt::format("inputs: {}, which is not indexed,", name), dtype);

  std::optional<int>& threads = spec.tuning.threads_per_row;
  threads = threads.value_or(
      std::min(ceil_pow2(ceil_div(spec.width, 2 * device::piece_size(spec.width))), max_threads));
  require_pow2("tuning.threads_per_row", *threads, 1, max_threads);
  return {spec, std::move(body), std::max(*threads, 4 * warp_size)};
}

Program Self::program(const Plan& plan) {
  const RowBody& body = plan.body;
  Config config;
  body.function(plan.spec).add_to(config);
  jit::set_types(config, "Operands", dtypes_of(body.operands));
  jit::set_types(config, "Results", dtypes_of(plan.spec.outputs, {plan.spec.dtype}));
  int kinds = 0;
  for (int shift = 0; const device::Reduction kind : body.reductions)
    kinds |= static_cast<int>(kind) << std::exchange(shift, shift + 2);
  return program_of(plan.spec, "rowwise/rowwise.cuh",
                    config.set("operands", static_cast<int>(body.operands.size()))
                        .set("reductions", static_cast<int>(body.reductions.size()))
                        .set("reduction_kinds", kinds)
                        .set("threads", plan.threads));
}

Launch<device::RowwiseParams> Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  const Dims shape = with_width("y", args.y, spec.width);
  const auto rows = [&]<class Void>(std::string_view argument, const BasicTensorView<Void>& view, DType dtype,
                                    const Dims& own) {
    TensorChecker check{device.ordinal, dtype};
    check.require(argument, view, own);
    if (device::piece_size(spec.width) > 1 && own[own.rank() - 1] > 1) check.require_aligned(argument);
    const FlatRows flat = flatten_rows(argument, view);
    return device::Rows<Void>{view.data, flat.count > 1 ? flat.stride : 0, own[own.rank() - 1] > 1 ? 1 : 0};
  };
  device::RowwiseParams params{.results = {rows("y", args.y, spec.dtype, shape)}};
  params.rows = flatten_rows("y", args.y).count;
  if (params.rows > std::numeric_limits<int>::max())
    fail("y: expected fewer than 2^31 rows, got {}", params.rows);

  NamedInputs tables;
  const auto inputs = in_declared_order(spec.inputs, args.inputs);
  auto* operand = std::begin(params.operands);
  for (auto view = inputs.begin(); const auto& [input, dtype] : spec.inputs) {
    if (plan.body.tables.contains(input)) {
      tables.push_back({input, *view});
    } else {
      *operand++ = rows(input, *view, dtype, view->shape.rank() == 1 ? Dims{spec.width} : shape);
    }
    ++view;
  }
  params.tables = plan.binder.bind(tables, device.ordinal, {{"row", params.rows}, {"column", spec.width}});

  std::vector<TensorView> outputs = in_declared_order(spec.outputs, args.outputs);
  const Dims one_each = with_width("y", args.y, 1);
  for (std::size_t i = 0; const auto& [output, dtype] : spec.outputs) {
    TensorView& view = outputs[i++];
    if (view.shape == Dims{std::span{shape.begin(), shape.end() - 1}}) view = view.reshape(one_each);
    params.results[i] = rows(output, view, dtype, view.shape == one_each ? one_each : shape);
  }
  return {{.grid = ceil_div(params.rows * *spec.tuning.threads_per_row, plan.threads),
           .block = plan.threads,
           .dependent = true},
          params};
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(RowwiseSpec);
