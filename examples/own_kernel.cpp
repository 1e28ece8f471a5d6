// Specialises, caches and launches a kernel of your own, written with kjit's device headers.

#include <iostream>
#include <vector>

#include <kjit/kjit.hpp>

constexpr const char* source = R"(
#include <kjit/common/reduce.cuh>

extern "C" __global__ void row_sums(const Config::Element* rows, float* sums) {
  float sum = 0;
  for (int i = threadIdx.x; i < Config::width; i += 32) {
    sum += kjit::device::to_float(rows[blockIdx.x * Config::width + i]);
  }
  sum = kjit::device::group_sum<32>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
)";

int main() try {
  const kjit::Context gpu;
  const kjit::Stream stream{gpu};
  const auto config = kjit::Config{}.set("Element", kjit::DType::f16).set("width", 1000);
  const kjit::Kernel row_sums =
      kjit::Compiler{gpu}.compile({.source = source, .config = config}).kernel("row_sums");

  auto rows = gpu.pool().allocate<kjit::f16>(stream, {4, 1000});
  auto sums = gpu.pool().allocate<float>(stream, {4});
  rows.upload(stream, std::vector(rows.size(), kjit::f16{0.25}));
  row_sums.launch(stream, {.grid = 4, .block = 32}, rows.data(), sums.data());
  for (const float sum : sums.to_host(stream)) std::cout << sum << '\n';  // 250
} catch (const kjit::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
