#include <array>

#include "ops/attention/decode_attention.hpp"
#include "ops/attention/merge_attention.hpp"
#include "ops/attention/prefill_attention.hpp"
#include "ops/gram/gram.hpp"
#include "ops/matrix/linear.hpp"
#include "ops/norm/gated_norm.hpp"
#include "ops/norm/rms_norm.hpp"
#include "ops/quant/quant_linear.hpp"
#include "ops/recurrent/causal_conv.hpp"
#include "ops/recurrent/delta_rule.hpp"
#include "ops/rotary/qkv_postprocess.hpp"
#include "ops/rotary/rope.hpp"
#include "ops/tokens/embedding.hpp"
#include "ops/tokens/sample.hpp"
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
