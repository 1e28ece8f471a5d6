#include <algorithm>
#include <cmath>

#include "core/math.hpp"
#include "ops/rowwise/rowwise.hpp"
#include "ops/snippet_reference.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<RowwiseSpec>;
using device::Reduction;

/// A sum in f32 takes up to `roundings` from any term to the total.
Expected reduced(Reduction kind, std::span<const Expected> terms, double roundings) {
  Expected total;
  if (kind == Reduction::max || kind == Reduction::min) {
    total.value = NAN;
    for (const auto [value, slack] : terms)
      total = {kind == Reduction::max ? std::fmax(total.value, value) : std::fmin(total.value, value),
               std::max(total.slack, slack)};
    return total;
  }
  for (const auto [value, slack] : terms)
    total = {total.value + value, total.slack + slack + roundings * f32_roundoff * std::abs(value)};
  return kind == Reduction::mean ? times(total, 1 / static_cast<double>(terms.size())) : total;
}

/// Some rows' calls of the body, with what is known of their reductions.
class RowCalls {
 public:
  RowCalls(const RowBody& body, const Inputs& inputs, std::size_t width, device::Range rows)
      : inputs_{inputs},
        width_{width},
        each_{first_known +
              static_cast<int>(std::max<std::size_t>(body.reductions.size() + body.operands.size(), 1))},
        arguments_(rows.size() * width * each_) {
    for (std::size_t i = 0; i < rows.size() * width; ++i) {
      const std::size_t row = rows.begin + i / width;
      Expected* call = &arguments_[i * each_];
      call[1].value = static_cast<double>(row);
      call[2].value = static_cast<double>(i % width);
      call += first_known + body.reductions.size();
      for (const auto& operand : body.operands)
        (call++)->value = inputs.at(operand.first)[rows.begin * width + i];
    }
  }

  std::vector<Expected> values_of(std::size_t wanted) {
    for (std::size_t i = 0; i < arguments_.size(); i += each_)
      arguments_[i].value = static_cast<double>(wanted);
    return run_within_slack(inputs_.run_snippet, "Body", arguments_, each_, {first_known, each_});
  }

  void reduce(std::size_t number, Reduction kind, double roundings) {
    const std::vector<Expected> terms = values_of(number);
    for (std::size_t first = 0; first < terms.size(); first += width_) {
      const Expected total = reduced(kind, {&terms[first], width_}, roundings);
      for (std::size_t i = first; i < first + width_; ++i)
        arguments_[i * each_ + first_known + number] = total;
    }
  }

 private:
  static constexpr int first_known = 3;

  const Inputs& inputs_;
  std::size_t width_;
  int each_;
  std::vector<Expected> arguments_;
};

}  // namespace

std::vector<Sample<RowwiseSpec>> Self::samples() {
  using enum DType;
  return {
      {{.width = 4096,
        .inputs = {{"gate", bf16}, {"up", bf16}, {"weight", bf16}},
        .body = "float x = silu(gate) * up;\nreturn x * rsqrtf(row_mean(x * x) + 1e-6f) * weight;"},
       {{"rows", 3}}},
      {{.dtype = f16,
        .width = 200,
        .inputs = {{"shift", f32}, {"x", f32}},
        .outputs = {{"mean", f32}},
        .body = "mean = row_mean(x);\nx -= mean;\nreturn x * rsqrtf(row_mean(x * x) + 1e-5f) + shift[row];"},
       {{"rows", 21}}},
      {{.dtype = f32,
        .width = 50257,
        .inputs = {{"x", bf16}},
        .body = "float weight = expf(x - row_max(x));\nreturn weight / row_sum(weight);"},
       {{"rows", 2}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const Dims shape{sizes.at("rows"), spec.width};
  const RowBody body{spec};
  Problem problem{
      .operands = {{"y", spec.dtype, shape}},
      .scalars = {{"row", static_cast<double>(shape[0])}},  // their count, under a name that no input has
      .aligned_only = device::piece_size(spec.width) > 1};
  for (const auto& [input, dtype] : body.operands) problem.operands.push_back({input, dtype, shape, normal});
  for (const auto& [output, dtype] : spec.outputs) problem.operands.push_back({output, dtype, shape});
  problem.work.bytes = bytes_of(problem.operands);
  add_snippet_inputs(problem, body.tables, std::max(shape[0], shape[1]), true);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const RowBody body{spec};
  const auto rows = static_cast<int>(inputs.at("row")[0]);
  const int at_once = ceil_div(1 << 18, spec.width);
  const int size = device::piece_size(spec.width);
  const double roundings = size + ceil_div(spec.width, size * *spec.tuning.threads_per_row) + 10;
  std::vector<std::string> results{"y"};
  for (const auto& output : spec.outputs) results.push_back(output.first);
  Outputs outputs;
  for (const std::string& result : results)
    outputs[result].reserve(static_cast<std::size_t>(rows) * spec.width);
  for (int first = 0; first < rows; first += at_once) {
    RowCalls calls{
        body, inputs, static_cast<std::size_t>(spec.width), {first, std::min(first + at_once, rows)}};
    std::size_t wanted = 0;
    for (const Reduction kind : body.reductions) calls.reduce(wanted++, kind, roundings);
    for (const std::string& result : results)
      std::ranges::copy(calls.values_of(wanted++), std::back_inserter(outputs[result]));
  }
  return outputs;
}

}  // namespace kjit::ops
