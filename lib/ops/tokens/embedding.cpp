#include "ops/tokens/embedding.hpp"

#include "core/math.hpp"
#include "ops/op_impl.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

using Self = Definition<EmbeddingSpec>;

Self::Plan Self::plan(Spec spec, Arch /*arch*/) {
  require_dtype("dtype", spec.dtype);
  require_range("vocabulary", spec.vocabulary, 1, max_vocabulary);
  require_range("hidden", spec.hidden, 8, 1 << 20);
  require_multiple("hidden", spec.hidden, 8);
  require_positive("scale", spec.scale);
  const int threads = resolve(spec.tuning, spec.hidden > 1024 ? 8 : 4);
  return {spec, threads};
}

Program Self::program(const Plan& plan) { return program_of(plan.spec, "tokens/embedding.cuh"); }

Launch<device::EmbeddingParams> Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  const int tokens = TensorChecker::count("tokens", args.tokens, 0, max_tokens);
  return {{.grid = tokens, .block = plan.threads, .dependent = true},
          {check.indices("tokens", args.tokens, tokens),
           check.aligned_rows("table", args.table, {spec.vocabulary, spec.hidden}),
           check.aligned_rows("y", args.y, {tokens, spec.hidden})}};
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(EmbeddingSpec);
