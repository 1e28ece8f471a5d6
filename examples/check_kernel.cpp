// Checks a kernel of your own against a function and against one of kjit's ops, and times it.

#include <algorithm>
#include <iostream>

#include <kjit/kjit.hpp>

namespace {

struct ReluSpec {
  kjit::DType Element = kjit::DType::bf16;
  int width = 1024;

  KJIT_CONFIG(Element, width);
};

constexpr const char* source = R"(
extern "C" __global__ void relu(const Config::Element* x, Config::Element* y) {
  using namespace kjit::device;
  const int i = blockIdx.x * Config::width + threadIdx.x;
  y[i] = from_float<Config::Element>(fmaxf(to_float(x[i]), 0));
}
)";

}  // namespace

int main() try {
  const kjit::Context gpu;
  const kjit::Compiler compiler{gpu};
  const ReluSpec spec;
  const kjit::Kernel relu =
      compiler.compile({.source = source, .config = kjit::Config::of(spec)}).kernel("relu");
  const auto op = kjit::Rowwise::compile(
      compiler, {.width = spec.width, .inputs = {{"x", spec.Element}}, .body = "fmaxf(x, 0)"});

  const kjit::Dims shape{512, spec.width};
  const std::vector operands{kjit::Operand::input("x", spec.Element, shape),
                             kjit::Operand::output("y", spec.Element, shape)};
  const auto kernel = [&](const kjit::Stream& stream, const kjit::Tensors& tensors) {
    relu.launch(stream, {.grid = shape[0], .block = spec.width}, tensors.at("x"), tensors.at("y"));
  };
  const auto function = [](const kjit::Values& inputs) {
    std::vector<double> y = inputs.at("x");
    for (double& value : y) value = std::max(value, 0.0);
    return kjit::Values{{"y", y}};
  };
  const auto composed = [&](const kjit::Stream& stream, const kjit::Tensors& tensors) {
    op.execute(stream, {.y = tensors.at("y"), .inputs = {{"x", tensors.at("x")}}});
  };

  // In doctest, write CHECK(kjit::check(...)), which prints the report if it fails.
  const kjit::Parity exact = kjit::check(gpu, operands, kernel, function);
  const kjit::Parity same = kjit::check(gpu, operands, kernel, composed);
  std::cout << exact << '\n'
            << same << '\n'
            << kjit::benchmark(gpu, operands, kernel).microseconds << " us\n";
  return exact && same ? 0 : 1;
} catch (const kjit::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
