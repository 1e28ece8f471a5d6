#include "ops/norm/rms_norm.hpp"

#include <algorithm>

#include "core/math.hpp"
#include "ops/op_impl.hpp"
#include "ops/quant/rounded_rows.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<RmsNormSpec>;

constexpr int max_hidden = 32768;
constexpr int max_threads = 1024;
constexpr int max_chunks_per_thread = 8;

/// Kernels see rows as [outer, inner]. This finds a cut of the leading axes into those two that suits all
/// tensors.
class RowFolding {
 public:
  explicit RowFolding(const Dims& shape) : shape_{shape}, axes_{shape.rank() - 1}, cut_{axes_} {}

  /// Cuts wherever `strides` do not run evenly from one axis into the next.
  void fit(std::string_view name, const Dims& strides) {
    int inner = -1;
    for (int axis = axes_ - 1; axis >= 0; --axis) {
      if (shape_[axis] <= 1) continue;
      if (inner >= 0 && strides[axis] != strides[inner] * shape_[inner]) {
        if (cut_ != axes_ && cut_ != inner) {
          fail("{}: the rows of shape {} with strides {} take more than two strides to walk", name,
               to_string(shape_), to_string(strides));
        }
        cut_ = inner;
      }
      inner = axis;
    }
  }

  std::int64_t rows() const { return count_from(0); }
  std::int64_t inner_rows() const { return count_from(cut_); }

  template <class Void>
  device::Rows<Void> rows_of(const BasicTensorView<Void>& view) const {
    return {view.data, last_stride(view.strides, cut_), last_stride(view.strides, axes_)};
  }

 private:
  std::int64_t count_from(int first) const {
    std::int64_t count = 1;
    for (int axis = first; axis < axes_; ++axis) {
      if (shape_[axis] < 0 || __builtin_mul_overflow(count, shape_[axis], &count)) {
        fail("x: the shape {} has a negative extent or overflows 64 bits", to_string(shape_));
      }
    }
    return count;
  }

  std::int64_t last_stride(const Dims& strides, int end) const {
    while (end > 0 && shape_[end - 1] <= 1) --end;
    return end > 0 ? strides[end - 1] : 0;
  }

  const Dims& shape_;
  int axes_;
  int cut_;
};

}  // namespace

Self::Plan Self::plan(Spec spec, Arch /*arch*/) {
  require_dtype("dtype", spec.dtype);
  require_range("hidden", spec.hidden, 1, max_hidden);
  require_not_negative("epsilon", spec.epsilon);
  if (spec.post_norm && !spec.residual) fail("post_norm: it needs residual");
  if (spec.scaled_sum && !spec.residual) fail("scaled_sum: it needs residual");
  if (spec.fp8) {
    require_dtype("dtype", spec.dtype, {DType::bf16, DType::f16});
    require_multiple("hidden", spec.hidden, 32);
  }
  if (spec.group_size != 0 && (spec.group_size != device::fp8_group || !spec.fp8))
    fail("group_size: expected 0, or 128 with fp8; got {}", spec.group_size);

  const int chunks = ceil_pow2(ceil_div(spec.hidden * static_cast<int>(size_of(spec.dtype)), chunk_bytes));
  const int fewest_threads = std::max(ceil_div(chunks, max_chunks_per_thread), spec.group_size / 8);
  constexpr std::string_view why = "a thread holds at most 128 bytes of a row";
  auto& [threads, warps] = spec.tuning;
  if (warps)
    require_pow2("tuning.warps", *warps, ceil_div(fewest_threads, warp_size), max_threads / warp_size, why);
  const int most_threads = warps ? *warps * warp_size : max_threads;
  threads = threads.value_or(std::clamp(chunks / 2, fewest_threads, most_threads));
  require_pow2("tuning.threads_per_row", *threads, fewest_threads, most_threads,
               fmt::format("{}, and a row stays in one block", why));
  warps = warps.value_or(std::max(*threads / warp_size, 4));
  return {spec, *warps * warp_size / *threads};
}

Program Self::program(const Plan& plan) {
  return program_of(plan.spec, "norm/rms_norm.cuh",
                    Config{}
                        .set("weighted", plan.spec.weight != NormWeight::none)
                        .set("one_plus", plan.spec.weight == NormWeight::one_plus));
}

Launch<device::RmsNormParams> Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  TensorChecker::extent("x", args.x, 0);
  Dims shape = args.x.shape;
  shape[shape.rank() - 1] = spec.hidden;

  RowFolding folding{shape};
  const std::int64_t rows = folding.rows();
  const auto require_rows = [&](std::string_view argument, const auto& view) {
    check.require(argument, view, shape);
    folding.fit(argument, view.strides);
  };
  require_rows("x", args.x);
  check.require("y", args.y, shape, spec.fp8 ? DType::e4m3 : spec.dtype);
  folding.fit("y", args.y.strides);
  if (spec.fp8) {
    check.require_aligned("x and y");
    require_row_scales(check, "scales", args.scales, {rows, spec.hidden, spec.group_size});
  } else {
    TensorChecker::forbid("scales", args.scales, "the spec's fp8 is false");
  }
  if (spec.residual) {
    require_rows("residual", args.residual);
    require_rows("sum", args.sum);
  } else {
    TensorChecker::forbid("residual", args.residual, "the spec's residual is false");
    TensorChecker::forbid("sum", args.sum, "the spec's residual is false");
  }
  const void* weight = check.weight("weight", args.weight, spec.hidden, spec.weight != NormWeight::none,
                                    "the spec's weight is none");
  const void* post_weight = check.weight("post_weight", args.post_weight, spec.hidden,
                                         spec.post_norm && spec.weight != NormWeight::none,
                                         "the spec has no post_norm with a weight");

  return {{.grid = ceil_div(rows, plan.rows_per_block),
           .block = *spec.tuning.warps * warp_size,
           .dependent = true},
          {.x = folding.rows_of(args.x),
           .residual = folding.rows_of(args.residual),
           .y = folding.rows_of(args.y),
           .sum = folding.rows_of(args.sum),
           .weight = weight,
           .post_weight = post_weight,
           .sum_scale = static_cast<const float*>(TensorChecker{device.ordinal, DType::f32}.weight(
               "sum_scale", args.sum_scale, 1, spec.scaled_sum, "the spec's scaled_sum is false")),
           .scales = static_cast<float*>(args.scales.data),
           .scales_stride = args.scales.strides[0],
           .rows = rows,
           .inner_rows = folding.inner_rows(),
           .aligned = check.aligned()}};
}

std::vector<RmsNormSpec::Tuning> Self::candidates() {
  std::vector<Spec::Tuning> tunings;
  for (int warps = 2; warps <= max_threads / warp_size; warps *= 2) {
    for (int threads = warps > 8 ? warps * warp_size : 4; threads <= warps * warp_size; threads *= 2) {
      tunings.push_back({threads, warps});
    }
  }
  return tunings;
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(RmsNormSpec);
