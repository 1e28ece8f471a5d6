#include "ops/tokens/embedding.hpp"

namespace kjit::ops {

using Self = Definition<EmbeddingSpec>;

std::vector<Sample<EmbeddingSpec>> Self::samples() {
  return {{{.vocabulary = 2048, .hidden = 1024}, {{"tokens", 30}}},
          {{DType::f32, 7, 1208}, {{"tokens", 50}}},
          {{.vocabulary = 40, .hidden = 1152, .scale = 33.941125}, {{"tokens", 9}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  const Dims rows{sizes.at("tokens"), spec.hidden};
  const auto token = [count = spec.vocabulary](std::int64_t index, double /*noise*/) {
    return static_cast<double>(index * 7919 % (count + 2) - 1);  // from one before the table to one past it
  };
  return {.operands = {{"tokens", with_options ? DType::i64 : DType::i32, {rows[0]}, token},
                       {"table", spec.dtype, {spec.vocabulary, spec.hidden}, normal},
                       {"y", spec.dtype, rows}},
          .work = {2.0 * static_cast<double>(rows.elements()) * static_cast<double>(size_of(spec.dtype))},
          .aligned_only = true};
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const std::vector<double>& table = inputs.at("table");
  const double scale = round_to(spec.dtype, spec.scale);
  std::vector<Expected> y;
  for (const double token : inputs.at("tokens")) {
    const bool known = 0 <= token && token < spec.vocabulary;
    for (int i = 0; i < spec.hidden; ++i)
      y.push_back({known ? table[static_cast<std::size_t>(token) * spec.hidden + i] * scale : 0});
  }
  return {{"y", std::move(y)}};
}

}  // namespace kjit::ops
