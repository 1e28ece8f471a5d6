#include <array>

#include "ops/decode_attention.hpp"
#include "ops/gram.hpp"
#include "ops/linear.hpp"
#include "ops/merge_attention.hpp"
#include "ops/qkv_postprocess.hpp"
#include "ops/quant_linear.hpp"
#include "ops/rms_norm.hpp"
#include "ops/rope.hpp"
#include "registry/registered.hpp"

namespace kjit::registry {

std::span<const OpType* const> op_types() {
  static const std::array table{
      Registered<RmsNormSpec>::instance(),        Registered<RopeSpec>::instance(),
      Registered<QkvPostprocessSpec>::instance(), Registered<DecodeAttentionSpec>::instance(),
      Registered<MergeAttentionSpec>::instance(), Registered<GramSpec>::instance(),
      Registered<LinearSpec>::instance(),         Registered<QuantLinearSpec>::instance(),
  };
  return table;
}

}  // namespace kjit::registry
