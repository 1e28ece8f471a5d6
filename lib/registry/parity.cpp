#include "registry/parity.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "registry/operands.hpp"

namespace kjit::registry {
namespace {

// The reference holds about 30 bytes for each element.
constexpr std::int64_t max_elements = 1 << 29;

constexpr std::array layout_names{"dense", "padded", "unaligned"};

}  // namespace

void merge(Parity& parity, const Parity& other) {
  parity.worst = std::max(parity.worst, other.worst);
  parity.largest_error = std::max(parity.largest_error, other.largest_error);
  parity.wrong += other.wrong;
  parity.compared += other.compared;
  parity.reference_microseconds = std::max(parity.reference_microseconds, other.reference_microseconds);
  if (parity.passed()) parity.failure = other.failure;
}

Parity compare(std::string_view name, DType dtype, std::span<const double> results,
               std::span<const ops::Expected> expected) {
  if (results.size() != expected.size()) {
    return {0, fmt::format("{} has {} elements, its reference {}", name, results.size(), expected.size())};
  }
  Parity parity{.compared = std::ssize(results)};
  for (std::size_t i = 0; i < results.size(); ++i) {
    const auto [value, slack] = expected[i];
    if (results[i] == value || (std::isnan(value) && std::isnan(results[i]))) continue;
    if (std::isinf(results[i]) && results[i] == ops::round_to(dtype, value + std::copysign(slack, value)))
      continue;
    const double tolerance = slack + ops::half_ulp(dtype, std::abs(value) + slack);
    const double error = std::abs(results[i] - value);
    const double share = error / tolerance;
    parity.largest_error = std::max(parity.largest_error, std::isnan(error) ? HUGE_VAL : error);
    parity.worst = std::max(parity.worst, std::isnan(share) ? HUGE_VAL : share);
    if (share <= 1) continue;
    ++parity.wrong;
    if (parity.passed()) {
      parity.failure = fmt::format("{}[{}] is {:.9g}, expected {:.9g} within {:.3g}", name, i, results[i],
                                   value, tolerance);
    }
  }
  return parity;
}

Trial::Trial(const Context& context, const std::vector<Operand>& operands, Layout layout, std::uint64_t seed)
    : stream{context}, context_{context}, layout_{layout}, seed_{seed} {
  double elements = 0;
  for (const Operand& operand : operands) elements += static_cast<double>(operand.shape.elements());
  if (elements > max_elements)
    fail("a check takes at most {} elements, got {}; use smaller sizes", max_elements, elements);
  for (const Operand& operand : operands) add(operand);
}

void Trial::add(const Operand& operand) {
  GuardedTensor host{operand.dtype, operand.shape, operand.dense ? Layout::dense : layout_};
  if (operand.generate)
    host.write(inputs[operand.name] =
                   generate(operand, seed_ * 64 + staged_.size(), operand.shape.elements()));
  auto device = context_.pool().allocate<std::byte>(stream, host.bytes().size());
  device.upload(stream, host.bytes());
  tensors[operand.name] = host.view(device.data(), context_.device().ordinal);
  staged_.push_back({operand, std::move(host), std::move(device)});
}

Parity Trial::inspect(Staged& staged, const ops::Outputs& expected) const {
  const Operand& operand = staged.operand;
  if (operand.generate && !operand.updated) {
    const bool unchanged = std::ranges::equal(staged.device.to_host(stream), staged.host.bytes());
    return {0, unchanged ? "" : fmt::format("the input {} was changed", operand.name)};
  }
  staged.device.download(stream, staged.host.bytes());
  stream.synchronize();
  if (!staged.host.guards_intact()) return {0, fmt::format("memory beside {} was written", operand.name)};
  const auto found = expected.find(operand.name);
  if (operand.name == "workspace" && found == expected.end()) return {};
  if (found == expected.end()) fail("the reference gives no {}", operand.name);
  return compare(operand.name, operand.dtype, staged.host.read(), found->second);
}

Parity Trial::inspect(const ops::Outputs& expected) {
  Parity parity;
  for (Staged& staged : staged_) merge(parity, inspect(staged, expected));
  if (!parity.passed())
    parity.failure += fmt::format(" ({} tensors)", layout_names.at(static_cast<std::size_t>(layout_)));
  return parity;
}

Values Trial::outputs() {
  Values values;
  for (auto& [operand, host, device] : staged_) {
    if (operand.generate && !operand.updated) continue;
    device.download(stream, host.bytes());
    stream.synchronize();
    values[operand.name] = host.read();
  }
  return values;
}

Parity check_parity(const Context& context, const AnyOp& op, const ops::Sizes& sizes, Layout layout,
                    const std::function<ops::RunSnippet(const Values&)>& other_snippets) {
  const ops::Problem problem = op.problem(sizes, layout != Layout::dense);
  Trial trial{context, problem.operands,
              problem.aligned_only && layout == Layout::unaligned ? Layout::dense : layout, 1};
  for (const auto& [name, value] : problem.scalars) trial.inputs[name] = {value};
  const auto arguments = [&] { return arguments_for(op, trial.tensors, problem.scalars); };
  if (const std::size_t bytes = op.workspace_bytes(arguments()); bytes > 0)
    trial.add({.name = "workspace", .dtype = DType::u8, .shape = {bytes}, .dense = true});

  op.execute(trial.stream, arguments());
  trial.inputs.run_snippet =
      other_snippets ? other_snippets(trial.inputs) : op.plain_snippets(trial.stream, arguments());
  const Stopwatch watch;
  const ops::Outputs expected = op.reference(trial.inputs);
  const double microseconds = watch.microseconds();
  Parity parity = trial.inspect(expected);
  parity.reference_microseconds = microseconds;
  return parity;
}

Parity check_parity(const Context& context, const AnyOp& op, const ops::Sizes& sizes) {
  Parity parity;
  for (const Layout layout : {Layout::dense, Layout::padded, Layout::unaligned}) {
    merge(parity, check_parity(context, op, sizes, layout));
  }
  return parity;
}

}  // namespace kjit::registry
