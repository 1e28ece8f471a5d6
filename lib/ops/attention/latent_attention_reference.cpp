#include "ops/attention/latent_attention.hpp"

namespace kjit::ops {

using Self = Definition<LatentAttentionSpec>;

std::vector<Sample<LatentAttentionSpec>> Self::samples() {
  const auto sizes = [](int tokens, int cached, int batch) {
    return Sizes{{"tokens", tokens}, {"cached", cached}, {"batch", batch}};
  };
  return {{{.heads = 16, .page_size = 16, .scale = 0.07}, sizes(6, 700, 4)},
          {{.heads = 128, .page_size = 64, .scale = 0.1, .first_key = 21}, sizes(1, 150, 2)},
          {{DType::f16, 5, 128, 24, 2, 0.2, true}, sizes(40, 100, 3)}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  Problem problem = Prefill::problem(as_prefill(spec), sizes, with_options);
  const double width = spec.latent_dim + spec.rotary_dim;
  const double of_tokens = bytes_of({problem.operands[0], problem.operands[1]});
  problem.work.bytes = of_tokens + (problem.work.bytes - of_tokens) * width / (width + spec.latent_dim);
  std::erase_if(problem.operands, [](const Operand& operand) { return operand.name == "value_cache"; });
  Operand& cache = *std::ranges::find(problem.operands, "key_cache", &Operand::name);
  cache.name = "cache";
  cache.shape = {cache.shape[0], cache.shape[2], cache.shape[3]};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  Inputs both = inputs;
  const std::vector<double>& keys = both["key_cache"] = std::move(both["cache"]);
  for (std::size_t first = 0; first < keys.size(); first += spec.latent_dim + spec.rotary_dim)
    std::copy_n(&keys[first], spec.latent_dim, std::back_inserter(both["value_cache"]));
  return Prefill::reference(as_prefill(spec), both);
}

}  // namespace kjit::ops
