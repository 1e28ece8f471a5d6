#include "ops/snippet_reference.hpp"

#include <algorithm>
#include <cmath>

#include "core/dtype.hpp"
#include "core/math.hpp"

namespace kjit::ops {
namespace {

constexpr std::size_t calls_at_once = 1 << 16;

/// The call as it is, with all its uncertain arguments raised, and with each of them raised and lowered.
void add_probes(std::vector<double>& probes, std::span<const Expected> call, device::Range uncertain) {
  const auto add = [&](device::Range moved, int sign) {
    for (int i = 0; const auto [value, slack] : call)
      probes.push_back(moved.holds(i++) && std::isfinite(value)
                           ? value + sign * (slack + 2 * f32_roundoff * std::abs(value))
                           : value);
  };
  add({}, 0);
  add(uncertain, 1);
  for (int i = uncertain.begin; i < uncertain.end; ++i) {
    add({i, i + 1}, 1);
    add({i, i + 1}, -1);
  }
}

Expected from_probes(std::span<const double> results) {
  const double value = results[0];
  if (!std::isfinite(value)) return {value};
  const auto change = [&](std::size_t probe) {
    return std::isnan(results[probe]) ? 0 : std::abs(results[probe] - value);
  };
  double changes = 0;
  for (std::size_t probe = 2; probe < results.size(); probe += 2)
    changes += std::max(change(probe), change(probe + 1));
  // The two kernels may fuse different products with sums.
  return {value, std::max(changes, change(1)) + 4 * f32_roundoff * std::abs(value)};
}

}  // namespace

void add_snippet_inputs(Problem& problem, const TensorTypes& inputs, std::int64_t longest, bool short_runs) {
  const Dims shape{ceil_div(std::max<std::int64_t>(longest, 1 << 17), 3 * 5 * 67), 3, 5, 67};
  const auto positive = [](std::int64_t index, double noise) {
    return std::ldexp(std::exp(noise / 2), -static_cast<int>(index % 7));
  };
  for (const auto& [name, dtype] : inputs) {
    const auto whole = [run = short_runs ? 7 : 281, truth = dtype == DType::boolean](std::int64_t index,
                                                                                     double /*noise*/) {
      const std::int64_t number = (index + 40) / run;
      return static_cast<double>(truth ? static_cast<int>(number % 3 != 1)
                                       : (1 + number) * 37 % 61 % (run + 1));
    };
    problem.operands.push_back({.name = name,
                                .dtype = dtype,
                                .shape = shape,
                                .generate = is_floating(dtype) ? Operand::Generator{positive} : whole,
                                .dense = true});
  }
}

std::vector<Expected> run_within_slack(const RunSnippet& run, std::string_view snippet,
                                       std::span<const Expected> arguments, int each,
                                       device::Range uncertain) {
  const std::size_t calls = arguments.size() / each;
  const std::size_t probes_each = 2 + 2 * static_cast<std::size_t>(uncertain.size());
  std::vector<Expected> values;
  values.reserve(calls);
  for (std::size_t first = 0; first < calls; first += calls_at_once) {
    std::vector<double> probes;
    for (std::size_t call = first; call < std::min(first + calls_at_once, calls); ++call)
      add_probes(probes, arguments.subspan(call * each, each), uncertain);
    const std::vector<double> results = run(snippet, probes, each);
    for (std::size_t i = 0; i < results.size(); i += probes_each)
      values.push_back(from_probes({&results[i], probes_each}));
  }
  return values;
}

}  // namespace kjit::ops
