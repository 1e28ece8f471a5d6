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

/// An operand's image on the host, and its copy on the device.
struct Staged {
  ops::Operand operand;
  GuardedTensor host;
  Buffer<std::byte> device;
};

void require_checkable(const ops::Problem& problem) {
  double elements = 0;
  for (const ops::Operand& operand : problem.operands)
    elements += static_cast<double>(operand.shape.elements());
  if (elements > max_elements)
    fail("a check takes at most {} elements, got {}; use smaller sizes", max_elements, elements);
}

Parity inspect(Staged& staged, const Stream& stream, const ops::Outputs& expected) {
  const ops::Operand& operand = staged.operand;
  if (operand.generate && !operand.updated) {
    const bool unchanged = std::ranges::equal(staged.device.to_host(stream), staged.host.bytes());
    return {0, unchanged ? "" : fmt::format("the input {} was changed", operand.name)};
  }
  staged.device.download(stream, staged.host.bytes());
  stream.synchronize();
  if (!staged.host.guards_intact()) return {0, fmt::format("memory beside {} was written", operand.name)};
  if (operand.name == "workspace") return {};
  return compare(operand.name, operand.dtype, staged.host.read(), expected.at(operand.name));
}

}  // namespace

void Parity::merge(const Parity& other) {
  worst = std::max(worst, other.worst);
  largest_error = std::max(largest_error, other.largest_error);
  reference_microseconds = std::max(reference_microseconds, other.reference_microseconds);
  if (passed()) failure = other.failure;
}

Parity compare(std::string_view name, DType dtype, std::span<const double> results,
               std::span<const ops::Expected> expected) {
  if (results.size() != expected.size()) {
    return {0, fmt::format("{} has {} elements, its reference {}", name, results.size(), expected.size())};
  }
  Parity parity;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const auto [value, slack] = expected[i];
    if (results[i] == value || (std::isnan(value) && std::isnan(results[i]))) continue;
    const double tolerance = slack + ops::half_ulp(dtype, std::abs(value) + slack);
    const double error = std::abs(results[i] - value);
    const double share = error / tolerance;
    parity.largest_error = std::max(parity.largest_error, std::isnan(error) ? HUGE_VAL : error);
    parity.worst = std::max(parity.worst, std::isnan(share) ? HUGE_VAL : share);
    if (parity.worst > 1 && parity.passed()) {
      parity.failure = fmt::format("{}[{}] is {:.9g}, expected {:.9g} within {:.3g}", name, i, results[i],
                                   value, tolerance);
    }
  }
  return parity;
}

Parity check_parity(const Context& context, const AnyOp& op, const ops::Sizes& sizes, Layout layout,
                    std::uint64_t seed) {
  const Stream stream{context};
  const ops::Problem problem = op.problem(sizes, layout != Layout::dense);
  require_checkable(problem);
  if (problem.aligned_only && layout == Layout::unaligned) layout = Layout::dense;

  ops::Inputs inputs;
  for (const auto& [name, value] : problem.scalars) inputs[name] = {value};
  std::vector<Staged> operands;
  std::map<std::string, TensorView> views;
  const auto stage = [&](const ops::Operand& operand) {
    GuardedTensor host{operand.dtype, operand.shape, operand.dense ? Layout::dense : layout};
    if (operand.generate) {
      host.write(inputs[operand.name] =
                     generate(operand, seed * 64 + operands.size(), operand.shape.elements()));
    }
    auto device = context.pool().allocate<std::byte>(stream, host.bytes().size());
    device.upload(stream, host.bytes());
    views[operand.name] = host.view(device.data(), context.device().ordinal);
    operands.push_back({operand, std::move(host), std::move(device)});
  };
  std::ranges::for_each(problem.operands, stage);
  const std::size_t workspace_bytes = op.workspace_bytes(arguments_for(op.type(), views, problem.scalars));
  if (workspace_bytes > 0)
    stage({.name = "workspace", .dtype = DType::u8, .shape = {workspace_bytes}, .dense = true});

  op.execute(stream, arguments_for(op.type(), views, problem.scalars));
  const Stopwatch watch;
  const ops::Outputs expected = op.reference(inputs);
  Parity parity{.reference_microseconds = watch.microseconds()};
  for (Staged& staged : operands) parity.merge(inspect(staged, stream, expected));
  if (!parity.passed())
    parity.failure += fmt::format(" ({} tensors)", layout_names.at(static_cast<std::size_t>(layout)));
  return parity;
}

Parity check_parity(const Context& context, const AnyOp& op, const ops::Sizes& sizes) {
  Parity parity;
  for (const Layout layout : {Layout::dense, Layout::padded, Layout::unaligned}) {
    parity.merge(check_parity(context, op, sizes, layout));
  }
  return parity;
}

}  // namespace kjit::registry
