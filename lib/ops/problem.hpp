// An op's test inputs and expected outputs, described without a GPU.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include <kjit/core/operand.hpp>

namespace kjit::ops {

/// Per-call sizes by name, such as "tokens".
using Sizes = std::map<std::string, std::int64_t>;

/// Of an op that serves one sequence or a batch: 0 for the first.
std::int64_t batch_of(const Sizes& sizes);

/// A spec worth testing, and the sizes to test it at.
template <class Spec>
struct Sample {
  Spec spec;
  Sizes sizes;
};

using kjit::Operand;

/// Normal values, with a few that are 30 times larger.
double activation(std::int64_t index, double noise);

/// Values around 1.
double norm_weight(std::int64_t index, double noise);

double normal(std::int64_t index, double noise);

/// Positive values around 1.
double cache_scale(std::int64_t index, double noise);

Operand::Generator listed(std::vector<std::int64_t> values);

using Numbers = std::vector<std::int64_t>;

/// A length for each of a batch: all `most`; or, if `ragged`, spaced evenly in their logarithm from that
/// to 1. `with_empty` makes the middle one 0.
Numbers lengths_for(std::int64_t batch, std::int64_t most, bool ragged, bool with_empty);

/// Of sequences that lie end to end.
Numbers offsets_for(const Numbers& lengths);

/// What reading the inputs and writing the outputs moves.
double bytes_of(const std::vector<Operand>& operands);

/// The least that a call must move and compute.
struct Work {
  double bytes = 0;
  double flops = 0;
  double skipped_flops = 0;  // what a dense product would spend on top, on zeros
};

struct Problem {
  std::vector<Operand> operands;
  std::map<std::string, double> scalars{};
  Work work{};
  bool aligned_only = false;  // the op refuses rows that do not start on 16 bytes
};

/// Gives the value of a Config's snippet, such as "Score", for `each` arguments at a time.
using RunSnippet =
    std::function<std::vector<double>(std::string_view snippet, std::span<const double> arguments, int each)>;

/// The inputs as rounded to their dtypes, dense and by name. A scalar has one element.
struct Inputs : Values {
  using Values::Values;

  RunSnippet run_snippet;
};

/// A float64 result, and how far f32 arithmetic may stray from it before the final rounding.
struct Expected {
  double value = 0;
  double slack = 0;
};

/// What a checked output holds before the call.
inline constexpr Expected unwritten{std::numeric_limits<double>::quiet_NaN()};

std::vector<Expected> unchanged(const std::vector<double>& values);

using Outputs = std::map<std::string, std::vector<Expected>>;

/// The relative error of one f32 operation.
inline constexpr double f32_roundoff = 0x1p-24;

/// One more f32 operation.
Expected plus(Expected sum, double term);
Expected times(Expected product, double factor);

/// With the fast exponential, which loses a rounding for each unit of its argument.
Expected sigmoid(double value);
Expected silu(Expected sum);
Expected gelu_tanh(Expected sum);

/// The nearest value that `dtype` holds.
double round_to(DType dtype, double value);

/// The most that rounding a value of this magnitude can change it.
double half_ulp(DType dtype, double magnitude);

}  // namespace kjit::ops
