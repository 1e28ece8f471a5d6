#include <array>

#include "ops/causal_conv.hpp"
#include "ops/decode_attention.hpp"
#include "ops/delta_rule.hpp"
#include "ops/embedding.hpp"
#include "ops/gated_norm.hpp"
#include "ops/gram.hpp"
#include "ops/linear.hpp"
#include "ops/merge_attention.hpp"
#include "ops/prefill_attention.hpp"
#include "ops/qkv_postprocess.hpp"
#include "ops/quant_linear.hpp"
#include "ops/rms_norm.hpp"
#include "ops/rope.hpp"
#include "ops/sample.hpp"
#include "registry/registered.hpp"

namespace kjit::registry {

std::span<const OpType* const> op_types() {
  static const std::array table{
      Registered<RmsNormSpec>::instance(),          Registered<RopeSpec>::instance(),
      Registered<QkvPostprocessSpec>::instance(),   Registered<DecodeAttentionSpec>::instance(),
      Registered<MergeAttentionSpec>::instance(),   Registered<GramSpec>::instance(),
      Registered<LinearSpec>::instance(),           Registered<QuantLinearSpec>::instance(),
      Registered<PrefillAttentionSpec>::instance(), Registered<CausalConvSpec>::instance(),
      Registered<DeltaRuleSpec>::instance(),        Registered<GatedNormSpec>::instance(),
      Registered<EmbeddingSpec>::instance(),        Registered<ArgmaxSpec>::instance(),
      Registered<SampleSpec>::instance(),
  };
  return table;
}

}  // namespace kjit::registry
