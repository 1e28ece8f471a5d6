#include "support/bind.hpp"

#include "ops/norm/rms_norm.hpp"
#include "ops/rotary/qkv_postprocess.hpp"
#include "ops/rotary/rope.hpp"

namespace kjit::test {
namespace {

const RmsNormSpec unweighted{.hidden = 64, .weight = NormWeight::none};

auto bind_norm(const ConstTensorView& x, const TensorView& y) {
  return test::bind(unweighted, {.x = x, .y = y});
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("a wrong tensor's error names the argument and what was expected") {
  const TensorView good = tensor({3, 64});
  TensorView on_host = good;
  on_host.device = host_device;
  TensorView null = good;
  null.data = nullptr;

  CHECK_ERROR(InvalidArgument, "x is missing", bind_norm({}, good));
  CHECK_ERROR(InvalidArgument, "y is missing", bind_norm(good, {}));
  CHECK_ERROR(InvalidArgument, "x: expected shape [3, 64], got [3, 65]", bind_norm(tensor({3, 65}), good));
  CHECK_ERROR(InvalidArgument, "y: expected shape [3, 64], got [4, 64]", bind_norm(good, tensor({4, 64})));
  CHECK_ERROR(InvalidArgument, "y: expected dtype bf16, got f16",
              bind_norm(good, tensor({3, 64}, DType::f16)));
  CHECK_ERROR(InvalidArgument, "x: expected a tensor on GPU 0, got one in host memory",
              bind_norm(on_host, good));
  CHECK_ERROR(InvalidArgument, "x: its data pointer is null", bind_norm(null, good));
  CHECK_ERROR(InvalidArgument, "x: expected a last stride of 1", bind_norm(strided({3, 64}, {1, 3}), good));
  CHECK_ERROR(InvalidArgument, "y: an output must not overlap", bind_norm(good, strided({3, 64}, {63, 1})));
  CHECK_ERROR(InvalidArgument, "negative", bind_norm(tensor({2, -1, 64}), tensor({2, -1, 64})));
  CHECK_ERROR(InvalidArgument, "weight was given", test::bind(unweighted, {good, tensor({64}), good}));
  CHECK_ERROR(InvalidArgument, "weight is missing",
              test::bind(RmsNormSpec{.hidden = 64}, {.x = good, .y = good}));
  CHECK_ERROR(InvalidArgument, "positions: expected dtype i32 or i64",
              test::bind(RopeSpec{.heads = 2, .head_dim = 32}, {good, good, tensor({3})}));
}

TEST_CASE("rows of any rank fold into two strides") {
  const auto launch = bind_norm(strided({2, 3, 1, 5, 64}, {3000, 1000, 7, 64, 1}), tensor({2, 3, 1, 5, 64}));
  CHECK(launch.params.rows == 30);
  CHECK(launch.params.inner_rows == 5);
  CHECK(launch.params.x.outer_stride == 1000);
  CHECK(launch.params.x.inner_stride == 64);
  CHECK(launch.params.y.outer_stride == 320);
  CHECK(launch.params.aligned);

  CHECK(bind_norm(tensor({64}), tensor({64})).params.rows == 1);
  CHECK(bind_norm(tensor({0, 64}), tensor({0, 64})).config.grid.count() == 0);
  CHECK_FALSE(bind_norm(strided({2, 64}, {65, 1}), tensor({2, 64})).params.aligned);
  CHECK_ERROR(InvalidArgument, "more than two strides",
              bind_norm(strided({2, 3, 5, 64}, {9000, 1000, 64, 1}), tensor({2, 3, 5, 64})));
}

TEST_CASE("qkv_postprocess takes packed or separate inputs but not both") {
  const QkvPostprocessSpec spec{
      .query_heads = 4, .kv_heads = 2, .head_dim = 8, .value_head_dim = 12, .weight = NormWeight::none};
  QkvPostprocessSpec::Args args{
      .query = tensor({5, 4, 8}), .key = tensor({5, 16}), .value = tensor({5, 2, 12})};
  CHECK_ERROR(InvalidArgument, "packed is missing", test::bind(spec, args));

  args.packed = tensor({5, 72});
  const auto params = test::bind(spec, args).params;
  CHECK(params.value.from.row<const bf16>(1, 1) - params.query.from.row<const bf16>(0, 0) == 72 + 48 + 12);
  CHECK_FALSE(params.aligned);

  args.key_in = args.key;
  CHECK_ERROR(InvalidArgument, "key_in was given, but so was packed", test::bind(spec, args));
}

TEST_SUITE_END();

}  // namespace kjit::test
