#include <array>

#include "ops/attention/decode_attention.hpp"
#include "ops/attention/latent_attention.hpp"
#include "ops/attention/merge_attention.hpp"
#include "ops/attention/prefill_attention.hpp"
#include "ops/experts/experts.hpp"
#include "ops/experts/route_experts.hpp"
#include "ops/gram/gram.hpp"
#include "ops/matrix/linear.hpp"
#include "ops/norm/gated_norm.hpp"
#include "ops/norm/rms_norm.hpp"
#include "ops/quant/quant_linear.hpp"
#include "ops/recurrent/causal_conv.hpp"
#include "ops/recurrent/delta_rule.hpp"
#include "ops/recurrent/mamba2.hpp"
#include "ops/rotary/qkv_postprocess.hpp"
#include "ops/rotary/rope.hpp"
#include "ops/rowwise/rowwise.hpp"
#include "ops/tokens/embedding.hpp"
#include "ops/tokens/sample.hpp"
#include "registry/registered.hpp"

namespace kjit::registry {

template <class... Specs>
static std::span<const OpType* const> table_of() {
  static const std::array table{Registered<Specs>::instance()...};
  return table;
}

std::span<const OpType* const> op_types() {
  return table_of<RmsNormSpec, RopeSpec, QkvPostprocessSpec, DecodeAttentionSpec, MergeAttentionSpec,
                  GramSpec, LinearSpec, QuantLinearSpec, PrefillAttentionSpec, CausalConvSpec, DeltaRuleSpec,
                  GatedNormSpec, EmbeddingSpec, ArgmaxSpec, SampleSpec, RouteExpertsSpec, ExpertsSpec,
                  LatentAttentionSpec, RowwiseSpec, Mamba2Spec>();
}

}  // namespace kjit::registry
