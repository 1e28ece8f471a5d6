// One layer's decode step as one graph: QKV post-processing appends to a paged cache, and attention reads it.
// Positions, slots and lengths are on the device, so the graph serves every step.

#include <iostream>
#include <vector>

#include <kjit/kjit.hpp>

constexpr int batch = 2;
constexpr int query_heads = 32;
constexpr int kv_heads = 8;
constexpr int dim = 128;
constexpr int page_size = 16;
constexpr int pages_each = 4;

int main() try {
  const kjit::Context gpu;
  const kjit::Stream stream{gpu};
  const kjit::Compiler compiler{gpu};
  const auto qkv = kjit::QkvPostprocess::compile(compiler, {.query_heads = query_heads,
                                                            .kv_heads = kv_heads,
                                                            .head_dim = dim,
                                                            .normalize_value = false,
                                                            .weight = kjit::NormWeight::none,
                                                            .write_cache = true});
  const auto attention = kjit::DecodeAttention::compile(
      compiler, {.query_heads = query_heads, .kv_heads = kv_heads, .head_dim = dim, .page_size = page_size});

  const kjit::Pool& pool = gpu.pool();
  auto packed = pool.allocate<kjit::bf16>(stream, {batch, (query_heads + 2 * kv_heads) * dim});
  auto query = pool.allocate<kjit::bf16>(stream, {batch, query_heads, dim});
  auto output = pool.allocate<kjit::bf16>(stream, query.shape());
  auto keys = pool.allocate<kjit::bf16>(stream, {batch * pages_each, kv_heads, page_size, dim});
  auto values = pool.allocate<kjit::bf16>(stream, keys.shape());
  auto lengths = pool.allocate<int>(stream, {batch});
  auto slots = pool.allocate<int>(stream, {batch});
  auto page_table = pool.allocate<int>(stream, {batch, pages_each});
  const std::vector pages{5, 2, 7, 0, 1, 6, 3, 4};
  page_table.upload(stream, pages);

  kjit::DecodeAttention::Args attend{.query = query,
                                     .key_cache = keys,
                                     .value_cache = values,
                                     .output = output,
                                     .lengths = lengths,
                                     .page_table = page_table};
  auto workspace = pool.allocate<std::uint8_t>(stream, {attention.workspace_bytes(attend)});
  attend.workspace = workspace;

  const kjit::Graph step = kjit::Graph::capture(stream, [&] {
    // A new token's position is its sequence's length less one.
    qkv.execute(stream, {.packed = packed,
                         .query = query,
                         .positions = lengths,
                         .start_position = -1,
                         .key_cache = keys,
                         .value_cache = values,
                         .slots = slots});
    attention.execute(stream, attend);
  });

  for (int position = 0; position < 40; ++position) {
    const auto slot = [&](int sequence) {
      return pages[sequence * pages_each + position / page_size] * page_size + position % page_size;
    };
    packed.upload(stream,
                  std::vector(packed.size(), kjit::bf16{position + 1.0}));  // in place of a projection
    lengths.upload(stream, std::vector(batch, position + 1));
    slots.upload(stream, std::vector{slot(0), slot(1)});
    step.launch(stream);
  }
  // The values are 1 to 40, and the nearest weigh most.
  std::cout << "output[0] = " << static_cast<float>(output.to_host(stream)[0]) << '\n';
} catch (const kjit::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
