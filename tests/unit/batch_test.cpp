// What the host can see of a batch is refused by name.

#include "ops/attention/prefill_attention.hpp"
#include "ops/matrix/linear.hpp"
#include "ops/norm/rms_norm.hpp"
#include "ops/recurrent/causal_conv.hpp"
#include "ops/tokens/sample.hpp"
#include "support/bind.hpp"

namespace kjit::test {
namespace {

TensorView integers(const Dims& shape) { return tensor(shape, DType::i32); }
TensorView floats(const Dims& shape) { return tensor(shape, DType::f32); }

/// Binds good arguments with one of them replaced.
template <class Spec>
auto replacer(const Spec& spec, const typename Spec::Args& good) {
  CHECK_NOTHROW(test::bind(spec, good));
  return [=](auto argument, const auto& value) {
    auto args = good;
    args.*argument = value;
    test::bind(spec, args);
  };
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("a wrong batch of attention is refused") {
  using Args = PrefillAttentionSpec::Args;
  const TensorView heads = tensor({9, 4, 64});
  const TensorView cache = tensor({5, 2, 16, 64});
  const auto with =
      replacer(PrefillAttentionSpec{.query_heads = 4, .kv_heads = 2, .head_dim = 64, .page_size = 16},
               {heads, cache, cache, heads, integers({4}), integers({3}), integers({3, 2})});
  CHECK_ERROR(InvalidArgument, "offsets is missing", with(&Args::offsets, TensorView{}));
  CHECK_ERROR(InvalidArgument, "offsets: expected one more", with(&Args::offsets, integers({0})));
  CHECK_ERROR(InvalidArgument, "offsets: expected dtype i32 or i64", with(&Args::offsets, floats({4})));
  CHECK_ERROR(InvalidArgument, "lengths: expected shape [3]", with(&Args::lengths, integers({4})));
  CHECK_ERROR(InvalidArgument, "page_table: expected shape [3, 2]",
              with(&Args::page_table, integers({2, 2})));
  CHECK_ERROR(InvalidArgument, "lse: expected shape [9, 4]", with(&Args::lse, floats({3, 4})));
  CHECK_ERROR(InvalidArgument, "key_scale was given", with(&Args::key_scale, floats({1})));
  CHECK_ERROR(InvalidArgument, "workspace", with(&Args::workspace, tensor({16}, DType::u8)));
}

TEST_CASE("a wrong batch of a recurrence is refused") {
  using Args = CausalConvSpec::Args;
  const TensorView x = tensor({9, 32});
  TensorView y = x;
  y.data = static_cast<std::byte*>(y.data) + 1024;
  const auto with =
      replacer(CausalConvSpec{.channels = 32}, {x, tensor({4, 32}), tensor({3, 3, 32}), y, integers({4})});
  CHECK_ERROR(InvalidArgument, "one for each of 3 sequences, got 2", with(&Args::state, tensor({2, 3, 32})));
  CHECK_ERROR(InvalidArgument, "state: expected shape [3, 3, 32]", with(&Args::state, tensor({3, 32})));
  CHECK_ERROR(InvalidArgument, "slots: expected shape [3]", with(&Args::slots, integers({2})));
  CHECK_ERROR(InvalidArgument, "keep: expected shape [3]", with(&Args::keep, integers({1})));
}

TEST_CASE("wrong settings for rows of logits are refused") {
  using Args = SampleSpec::Args;
  const auto with = replacer(SampleSpec{.vocabulary = 100}, {floats({3, 100}), integers({3})});
  CHECK_ERROR(InvalidArgument, "min_p: expected 0 to 1", with(&Args::min_p, 1.5));
  CHECK_ERROR(InvalidArgument, "top_ps: expected shape [3]", with(&Args::top_ps, floats({2})));
  CHECK_ERROR(InvalidArgument, "temperatures: expected dtype f32", with(&Args::temperatures, tensor({3})));
  CHECK_ERROR(InvalidArgument, "mask: expected shape [3, 4]", with(&Args::mask, integers({3, 100})));
  CHECK_ERROR(InvalidArgument, "counts is missing", with(&Args::presence_penalties, floats({3})));
  CHECK_ERROR(InvalidArgument, "counts was given", with(&Args::counts, integers({3, 100})));
  CHECK_ERROR(InvalidArgument, "top_log_probs is missing", with(&Args::top_tokens, integers({3, 5})));
  CHECK_ERROR(InvalidArgument, "top_tokens", with(&Args::top_tokens, integers({3, 33})));
}

TEST_CASE("fields that contradict each other are refused") {
  const LinearSpec two_gates{.in_features = 64, .out_features = 64, .swiglu = true, .geglu = true};
  const LinearSpec split{
      .in_features = 64, .out_features = 64, .tuning = {.splits = 2}, .batch_invariant = true};
  CHECK_ERROR(InvalidArgument, "geglu: it takes the place of swiglu", test::bind(two_gates, {}));
  CHECK_ERROR(InvalidArgument, "batch_invariant", test::bind(split, {}));
  CHECK_ERROR(InvalidArgument, "post_norm: it needs residual",
              test::bind(RmsNormSpec{.hidden = 64, .post_norm = true}, {}));
}

TEST_SUITE_END();

}  // namespace kjit::test
