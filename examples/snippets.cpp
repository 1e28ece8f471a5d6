// ALiBi and a document mask inside prefill attention, and a fused norm from two lines.

#include <iostream>
#include <vector>

#include <kjit/kjit.hpp>

int main() try {
  using enum kjit::DType;
  const kjit::Context gpu;
  const kjit::Stream stream{gpu};
  const kjit::Compiler compiler{gpu};
  const auto attention =
      kjit::PrefillAttention::compile(compiler, {.query_heads = 2,
                                                 .kv_heads = 2,
                                                 .head_dim = 64,
                                                 .inputs = {{"slope", f32}, {"document", i32}},
                                                 .score = "score - slope[head] * (query - key)",
                                                 .mask = "document[query] == document[key]"});
  const auto norm =
      kjit::Rowwise::compile(compiler, {.dtype = f32,
                                        .width = 64,
                                        .inputs = {{"x", bf16}},
                                        .body = "float h = silu(x);\nreturn h * rsqrtf(row_mean(h * h));"});

  const auto filled = [&]<class T>(const kjit::Dims& shape, const std::vector<T>& values) {
    auto buffer = gpu.pool().allocate<T>(stream, shape);
    buffer.upload(stream, values);
    return buffer;
  };
  const std::vector halves(512, kjit::bf16{0.5});
  const auto query = filled({4, 2, 64}, halves);
  const auto cache = filled({2, 4, 64}, halves);
  const auto slope = filled({2}, std::vector{0.25F, 0.0625F});
  const auto document = filled({4}, std::vector{0, 0, 0, 1});
  auto output = gpu.pool().allocate<kjit::bf16>(stream, {4, 2, 64});
  auto y = gpu.pool().allocate<float>(stream, {4, 2, 64});

  attention.execute(stream, {.query = query,
                             .key_cache = cache,
                             .value_cache = cache,
                             .output = output,
                             .inputs = {{"slope", slope}, {"document", document}}});
  norm.execute(stream, {.y = y, .inputs = {{"x", output}}});
  std::cout << y.to_host(stream)[0] << '\n';  // 1
} catch (const kjit::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
