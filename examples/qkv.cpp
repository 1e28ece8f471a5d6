// Splits, normalises and rotates a QKV projection with one launch.

#include <iostream>
#include <vector>

#include <kjit/kjit.hpp>

int main() try {
  const kjit::Context gpu;
  const kjit::Stream stream{gpu};
  const kjit::Compiler compiler{gpu};
  const auto qkv =
      kjit::QkvPostprocess::compile(compiler, {.query_heads = 32, .kv_heads = 8, .head_dim = 128});

  const auto filled = [&](const kjit::Dims& shape, double value) {
    auto buffer = gpu.pool().allocate<kjit::bf16>(stream, shape);
    buffer.upload(stream, std::vector(buffer.size(), kjit::bf16{value}));
    return buffer;
  };
  const int tokens = 16;
  const auto packed = filled({tokens, (32 + 8 + 8) * 128}, 3);
  const auto weight = filled({128}, 0.5);
  auto query = gpu.pool().allocate<kjit::bf16>(stream, {tokens, 32, 128});
  auto key = gpu.pool().allocate<kjit::bf16>(stream, {tokens, 8, 128});
  auto value = gpu.pool().allocate<kjit::bf16>(stream, {tokens, 8, 128});

  qkv.execute(stream, {.packed = packed,
                       .query_weight = weight,
                       .key_weight = weight,
                       .query = query,
                       .key = key,
                       .value = value,
                       .start_position = 100});
  std::cout << "query[0] = " << static_cast<float>(query.to_host(stream)[0])
            << '\n';  // (cos 100 - sin 100) / 2
} catch (const kjit::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
