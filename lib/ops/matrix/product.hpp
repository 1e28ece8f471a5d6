// What the ops on the matrix pipeline share on the host.
#pragma once

#include <kjit/core/tensor.hpp>
#include <kjit/runtime/device.hpp>

#include "core/fail.hpp"
#include "kernels_src/matrix/layer.h"
#include "ops/definition.hpp"
#include "ops/matrix/epilogue.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

inline constexpr int max_features = 1 << 20;
inline constexpr int max_splits = 8;

/// Leading axes, taken as one.
struct FlatRows {
  std::int64_t count;
  std::int64_t stride;
};

/// Throws unless one stride walks all of the view's rows.
FlatRows flatten_rows(std::string_view name, const ConstTensorView& view);

/// The shape of `view` with another last axis.
Dims with_width(std::string_view name, const ConstTensorView& view, int width);

/// An operand of the pipeline, but for its `panel_rows`.
device::Matrix require_matrix(TensorChecker& check, std::string_view name, const ConstTensorView& view,
                              const Dims& shape);

/// Checks what follows a layer's product, and leaves `output_dtype` unset if it is the usual one.
void resolve_epilogue(auto& spec) {
  if (spec.output_dtype == spec.dtype) spec.output_dtype.reset();
  if (spec.output_dtype) require_dtype("output_dtype", *spec.output_dtype, {spec.dtype, DType::f32});
  if (spec.swiglu && spec.geglu) fail("geglu: it takes the place of swiglu, so give one of them");
}

/// What FeatureWriter needs.
Config epilogue_config(const auto& spec) {
  Config config;
  return Epilogue::of(spec)
      .add_to(config)
      .set("Element", spec.dtype)
      .set("Output", spec.output_dtype.value_or(spec.dtype))
      .set("bias", spec.bias)
      .set("residual", spec.residual)
      .set("gated", is_gated(spec))
      .set("has_snippet", !spec.epilogue.empty());
}

/// A layer's y, bias, residual and inputs. Unless its features are a multiple of 8, they need no alignment.
device::LayerOutput require_output(TensorChecker check, const auto& plan, const auto& args) {
  const auto& spec = plan.spec;
  const std::size_t alignment = spec.out_features % 8 == 0 ? chunk_bytes : 1;
  device::LayerOutput output{spec.out_features};
  output.y = check.require("y", args.y, with_width("x", args.x, spec.out_features),
                           spec.output_dtype.value_or(spec.dtype));
  check.require_aligned("y", alignment);
  output.y_stride = flatten_rows("y", args.y).stride;
  output.bias = check.weight("bias", args.bias, spec.out_features * (is_gated(spec) ? 2 : 1), spec.bias,
                             "the spec's bias is false");
  check.require_aligned("bias", alignment);
  if (spec.residual) {
    output.wide_residual = args.residual.dtype == spec.output_dtype;
    output.residual = check.require("residual", args.residual, args.y.shape,
                                    output.wide_residual ? DType::f32 : spec.dtype);
    check.require_aligned("residual");
    output.residual_stride = flatten_rows("residual", args.residual).stride;
  } else {
    TensorChecker::forbid("residual", args.residual, "the spec's residual is false");
  }
  output.inputs = plan.binder.bind(args.inputs, args.y.device,
                                   {{"row", flatten_rows("y", args.y).count}, {"column", spec.out_features}});
  return output;
}

void require_splits(int splits, int least, Arch arch);

/// The most splits with which all jobs still run at once.
int splits_that_fit(int jobs, int multiprocessors);

/// Gives the schedule as many stages as fit in `room`, up to `most`. Fewer than 2 will not do.
void fit_stages(device::Schedule& schedule, int room, int most);

/// Those of the groups that multiply, and the loaders.
int block_threads(int groups, Arch arch);

/// A block for each split of each job, or, with no splits, up to `blocks` that take one job after another.
LaunchConfig launch_config(const device::Schedule& schedule, int blocks, Arch arch);

}  // namespace kjit::ops
