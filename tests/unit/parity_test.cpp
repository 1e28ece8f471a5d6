#include "registry/parity.hpp"

#include "ops/rotary/rope.hpp"
#include "registry/any_spec.hpp"
#include "support/fake_driver.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

bool passes(double result, ops::Expected expected) {
  return registry::compare("y", DType::bf16, {&result, 1}, {&expected, 1}).passed();
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("the comparator allows one rounding and never NaN") {
  CHECK(passes(1, {1 + 0x1p-8}));
  CHECK_FALSE(passes(1, {1 + 0x1.1p-8}));
  CHECK(passes(1, {1 + 0x1.1p-8, 0x1p-12}));
  CHECK_FALSE(passes(NAN, {1, 1e30}));
  CHECK_FALSE(passes(HUGE_VAL, {1}));
  CHECK_FALSE(passes(1, {NAN}));
}

TEST_CASE("a guarded tensor notices a write to a gap or a band") {
  registry::GuardedTensor tensor{DType::f16, {2, 3}, registry::Layout::unaligned};
  const std::vector<double> values{1, 2, 3, 4, 5, 6};
  tensor.write(values);
  CHECK(tensor.read() == values);
  CHECK(tensor.guards_intact());
  for (const int offset : {-1, 6, 16}) {
    registry::GuardedTensor spoilt = tensor;
    static_cast<std::byte*>(spoilt.view(spoilt.bytes().data(), 0).data)[offset] = std::byte{0};
    CHECK_FALSE(spoilt.guards_intact());
  }
}

TEST_CASE_FIXTURE(FakeDriver, "a kernel that writes nothing fails parity") {
  const Context context;
  const auto op =
      registry::parse_specs(R"({"op": "rms_norm", "hidden": 64})").at(0).compile(Compiler{context});
  CHECK_CONTAINS(registry::check_parity(context, *op, {{"rows", 3}}).failure, "y[0] is nan");
}

TEST_CASE("the rope reference turns pairs as the contract says") {
  using Definition = ops::Definition<RopeSpec>;
  const auto plan =
      Definition::plan({.heads = 1, .head_dim = 8, .rotary_dim = 4, .pairing_dim = 6}, Arch::sm_90a);
  const auto y =
      Definition::reference(plan.spec, {{"x", {1, 1, 7, 0, 0, 8, 9, 9}}, {"start_position", {3}}}).at("y");
  const double slow = 3 * std::pow(10000, -2.0 / 6);
  const std::vector<double> expected{std::cos(3), std::cos(slow), 7, std::sin(3), std::sin(slow), 8, 9, 9};
  for (std::size_t i = 0; i < expected.size(); ++i) CHECK(y[i].value == doctest::Approx(expected[i]));
}

TEST_SUITE_END();

}  // namespace kjit::test
