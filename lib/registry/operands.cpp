#include "registry/operands.hpp"

#include <algorithm>
#include <numbers>

#include "core/math.hpp"
#include "core/parallel.hpp"

namespace kjit::registry {

double noise_at(std::uint64_t seed, std::int64_t index) {
  // SplitMix64, and then the sum of its four quarters.
  std::uint64_t bits = (seed << 40U) + (static_cast<std::uint64_t>(index) + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111eb;
  bits ^= bits >> 31U;
  double sum = 0;
  for (unsigned shift = 0; shift < 64; shift += 16) sum += static_cast<double>((bits >> shift) & 0xffffU);
  return (sum / 0xffff - 2) * std::numbers::sqrt3;
}

std::vector<double> generate(const ops::Operand& operand, std::uint64_t seed, std::int64_t count) {
  constexpr std::int64_t batch = 1 << 18;
  std::vector<double> values(static_cast<std::size_t>(count));
  parallel_for(static_cast<std::size_t>(ceil_div(count, batch)), [&](std::size_t part) {
    const std::int64_t first = static_cast<std::int64_t>(part) * batch;
    for (std::int64_t i = first; i < std::min(first + batch, count); ++i) {
      values[static_cast<std::size_t>(i)] =
          ops::round_to(operand.dtype, operand.generate(i, noise_at(seed, i)));
    }
  });
  return values;
}

std::vector<Argument> arguments_for(const AnyOp& op, const Tensors& tensors,
                                    const std::map<std::string, double>& scalars) {
  std::vector<Argument> arguments;
  for (const auto& [name, kind] : op.arguments()) {
    Argument& argument = arguments.emplace_back();
    if (const auto tensor = tensors.find(std::string{name}); tensor != tensors.end())
      argument = tensor->second;
    if (const auto scalar = scalars.find(std::string{name}); scalar != scalars.end()) {
      argument = kind == ArgumentInfo::Kind::integer ? Argument{static_cast<std::int64_t>(scalar->second)}
                                                     : Argument{scalar->second};
    }
  }
  return arguments;
}

}  // namespace kjit::registry
