// What a kernel's author has beside the compiler.

#include "jit/signature.hpp"
#include "support/fake_driver.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

struct Tile {
  enum class Order { rows, columns };

  DType Element = DType::f16;
  int width = 64;
  Order order = Order::columns;
  std::vector<float> taps{1, 2};

  KJIT_CONFIG(Element, width, order, taps);
};

constexpr const char* source = R"(
using Word = unsigned;
extern "C" __global__ void plain(const float* __restrict__ x, Config::Element* y, Word* bits, long long count, kjit::device::bf16 factor) {}
template <class T> __global__ void generic(T* x) {}
)";

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("a struct gives a Config") {
  CHECK(Config::of(Tile{}).header() == Config{}
                                           .set("Element", DType::f16)
                                           .set("width", 64)
                                           .set("order", 1)
                                           .set("taps", std::vector<float>{1, 2})
                                           .header());
}

TEST_CASE("the targets for one chip have its own instructions") {
  const Program program{
      .source = R"(__global__ void fence() { asm volatile("tcgen05.fence::before_thread_sync;"); })"};
  CHECK_CONTAINS(Compiler{parse_arch("SM_100a")}.compile(program).binary().ptx(), ".target sm_100a");
  CHECK_THROWS_AS(Compiler{parse_arch("10.0")}.compile(program), CompileError);
  CHECK_CONTAINS(RmsNorm::compile(Compiler{Arch::sm_120a}, {.hidden = 8}).binary().ptx(), ".target sm_120a");
  const FakeDriver driver;
  CHECK_ERROR(InvalidArgument, "does not run sm_100a", Compiler{Context{}, {.arch = Arch::sm_100a}});
}

TEST_CASE_FIXTURE(FakeDriver, "a launch refuses what is known to be wrong") {
  const Context context;
  const Stream stream{context};
  const Module module = Compiler{context}.compile({.source = source, .config = Config::of(Tile{})});
  auto floats = context.pool().allocate<float>(stream, {4, 4});
  auto halves = context.pool().allocate<f16>(stream, {4});
  const auto launch = [&](const auto& x, const auto& y, auto count, auto factor, LaunchConfig config = {}) {
    module.kernel("plain").launch(stream, config, x, y, halves.data(), count, factor);
  };
  launch(floats.view(), halves.data(), 4L, bf16{1});
  launch(floats.view().transpose(0, 1), nullptr, 4L, bf16{1}, {.strided = true});
  CHECK(launches.size() == 2);
  CHECK_ERROR(InvalidArgument, "parameter 1 points to f32, got f16",
              launch(halves.view(), halves.data(), 4L, bf16{1}));
  CHECK_ERROR(InvalidArgument, "parameter 2 points to f16, got f32",
              launch(floats.data(), floats.data(), 4L, bf16{1}));
  CHECK_ERROR(InvalidArgument, "has strides [1, 4]",
              launch(floats.view().transpose(0, 1), nullptr, 4L, bf16{1}));
  CHECK_ERROR(InvalidArgument, "parameter 4 is a number",
              launch(floats.data(), nullptr, floats.data(), bf16{1}));
  CHECK_ERROR(InvalidArgument, "parameter 5 is bf16, got f16", launch(floats.data(), nullptr, 4L, f16{1}));
  CHECK_ERROR(InvalidArgument, "points to i32, got f32",
              module.kernel("generic<int>").launch(stream, {}, floats.view()));
}

TEST_CASE("a parameter's type is known only where the source leaves no doubt") {
  const auto dtype_in = [](std::string_view text) { return jit::declared_parameters(text, "k", 1)[0].dtype; };
  CHECK(dtype_in("__global__ void __launch_bounds__(32) k(unsigned long long x[]) {}") == DType::u64);
  CHECK(dtype_in("__global__ void k(int*); __global__ void kk(int* x) {} __global__ void k(/* int */ __half "
                 "const* x) {}") == DType::f16);
  CHECK_FALSE(dtype_in("#if A\n__global__ void k(int* x) {}\n#else\n__global__ void k(float* x) {}\n#endif"));
  CHECK_FALSE(dtype_in("using T = int; struct S { using T = float; }; __global__ void k(S::T* x) {}"));
  CHECK_FALSE(dtype_in("__global__ void k(float** x) {}"));
  CHECK_FALSE(dtype_in("__global__ void k(Box<float>* x) {}"));
}

TEST_CASE_FIXTURE(FakeDriver, "a tensor map's error names the rule") {
  const Context context;
  const Stream stream{context};
  auto buffer = context.pool().allocate<f16>(stream, {8, 64});
  CHECK_ERROR(InvalidArgument, "box: expected 2 sizes", TensorMap::of(context, buffer, {8}));
  CHECK_ERROR(InvalidArgument, "no longer than a swizzle",
              TensorMap::of(context, buffer, {8, 64}, {.swizzle = 64}));
  CHECK_ERROR(InvalidArgument, "its last stride must be 1",
              TensorMap::of(context, buffer.view().transpose(0, 1), {8, 8}));
}

TEST_CASE_FIXTURE(FakeDriver,
                  "the public comparator reports a wrong element, a stray write and a changed input") {
  const Context context;
  const std::vector operands{Operand::input("x", DType::f32, {3, 4}),
                             Operand::output("y", DType::f32, {3, 4})};
  const Reference same = [](const Values& inputs) { return Values{{"y", inputs.at("x")}}; };
  // This driver's memory is the host's.
  const auto copying = [](const std::function<void(float* x, float* y)>& spoil) -> Launcher {
    return [=](const Stream& /*stream*/, const Tensors& tensors) {
      auto* x = static_cast<float*>(tensors.at("x").data);
      auto* y = static_cast<float*>(tensors.at("y").data);
      std::copy_n(x, 12, y);
      spoil(x, y);
    };
  };
  const Launcher right = copying([](float* /*x*/, float* /*y*/) {});
  const Launcher wrong = copying([](float* /*x*/, float* y) { y[7] += 0.001F; });
  CHECK(check(context, operands, right, same));
  CHECK(check(context, operands, right, right));
  CHECK(check(context, operands, wrong, same, {.tolerance = 0.01}));
  CHECK_CONTAINS(check(context, operands, wrong, right).report(), "1 of 12 elements are wrong");
  CHECK_CONTAINS(check(context, operands, copying([](float* /*x*/, float* y) { y[12] = 0; }), same).report(),
                 "beside y");
  CHECK_CONTAINS(check(context, operands, copying([](float* x, float* /*y*/) { x[0] = 0; }), same).report(),
                 "x was changed");
  CHECK_FALSE(check(context, operands, right, same, {.strided = true}));
  const Launcher idle = [](const Stream& /*stream*/, const Tensors& /*tensors*/) {};
  CHECK_ERROR(InvalidArgument, "does not write it", check(context, operands, idle, idle));
  CHECK_ERROR(InvalidArgument, "gives no y",
              check(context, operands, right, [](const Values& /*inputs*/) { return Values{}; }));
}

TEST_SUITE_END();

}  // namespace kjit::test
