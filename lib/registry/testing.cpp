#include <kjit/registry/testing.hpp>

#include <algorithm>
#include <cmath>

#include "core/dtype.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "registry/parity.hpp"
#include "registry/timing.hpp"

namespace kjit {
namespace {

using registry::Layout;
using registry::Trial;

void require_operands(const std::vector<Operand>& operands) {
  for (const Operand& operand : operands) {
    if (std::ranges::count(operands, operand.name, &Operand::name) > 1)
      fail("operands: two are named {}", quote(operand.name));
    if (operand.shape.rank() == 0)
      fail("operands: {} has no axes; give it the shape [1]", quote(operand.name));
  }
}

/// Integers are exact. NaN in a reference would let an element pass that was never written.
ops::Outputs with_slack(const Values& values, const std::vector<Operand>& operands, double tolerance) {
  ops::Outputs outputs;
  for (const auto& [name, elements] : values) {
    const auto operand = std::ranges::find(operands, name, &Operand::name);
    if (operand == operands.end() || (operand->generate && !operand->updated))
      fail("the reference gives {}, which is no output", quote(name));
    double squares = 0;
    for (const double& value : elements) {
      if (std::isnan(value))
        fail("the reference gives NaN for {}[{}], or does not write it", name, &value - elements.data());
      squares += std::isfinite(value) ? value * value : 0;
    }
    const double rms = std::sqrt(squares / static_cast<double>(elements.size()));
    const double share = is_floating(operand->dtype) ? tolerance : 0;
    std::vector<ops::Expected>& expected = outputs[name];
    for (const double value : elements)
      expected.push_back({value, std::isfinite(value) ? share * (std::abs(value) + rms) : 0});
  }
  return outputs;
}

Parity check_against(const Context& context, const std::vector<Operand>& operands, const Launcher& kernel,
                     const Reference& reference, const CheckOptions& options, double usual_tolerance) {
  require_operands(operands);
  const double tolerance = options.tolerance.value_or(usual_tolerance);
  if (!(tolerance >= 0 && tolerance < 1)) fail("tolerance must be 0 to under 1, got {}", tolerance);
  if (std::ranges::all_of(operands,
                          [](const Operand& operand) { return operand.generate && !operand.updated; }))
    fail("operands: none is an output, so there is nothing to compare");
  Parity parity;
  std::optional<ops::Outputs> expected;
  for (const Layout layout : {Layout::dense, Layout::padded}) {
    if (layout != Layout::dense && !options.strided) break;
    Trial trial{context, operands, layout, options.seed};
    trial.stream.synchronize();  // the kernel may use other streams
    kernel(trial.stream, trial.tensors);
    context.synchronize();
    if (!expected) expected = with_slack(reference(trial.inputs), operands, tolerance);
    registry::merge(parity, trial.inspect(*expected));
  }
  return parity;
}

}  // namespace

std::string Parity::report() const {
  if (passed())
    return fmt::format("{} elements match, the worst at {:.2f} of its tolerance", compared, worst);
  return wrong == 0 ? failure : fmt::format("{}; {} of {} elements are wrong", failure, wrong, compared);
}

Parity check(const Context& context, const std::vector<Operand>& operands, const Launcher& kernel,
             const Reference& reference, const CheckOptions& options) {
  return check_against(context, operands, kernel, reference, options, 0x1p-16);
}

Parity check(const Context& context, const std::vector<Operand>& operands, const Launcher& kernel,
             const Launcher& composed, const CheckOptions& options) {
  double tolerance = 0x1p-16;
  for (const Operand& operand : operands)
    tolerance = std::max(tolerance, 2 * ops::half_ulp(operand.dtype, 1));
  const auto reference = [&](const Values& /*inputs*/) {
    Trial trial{context, operands, Layout::dense, options.seed};
    trial.stream.synchronize();
    composed(trial.stream, trial.tensors);
    context.synchronize();
    return trial.outputs();
  };
  return check_against(context, operands, kernel, reference, options, tolerance);
}

Timing benchmark(const Context& context, const std::vector<Operand>& operands, const Launcher& kernel) {
  require_operands(operands);
  const double bytes = ops::bytes_of(operands);
  return {registry::Workload{context, {.operands = operands, .work = {bytes}}}.microseconds(kernel), bytes};
}

}  // namespace kjit
