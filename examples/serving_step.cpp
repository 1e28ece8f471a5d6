// One layer's step for a mixed batch, as one graph: QKV post-processing appends to a paged cache, and
// attention reads it. What describes the batch is on the device, so the graph serves prompts, chunks and
// single tokens alike. serving_step.py is the same in Python.

#include <algorithm>
#include <iostream>
#include <vector>

#include <kjit/kjit.hpp>

namespace {

constexpr int query_heads = 32;
constexpr int kv_heads = 8;
constexpr int dim = 128;
constexpr int packed_width = (query_heads + 2 * kv_heads) * dim;
constexpr int page_size = 16;
constexpr int pages_each = 8;
constexpr int batch = 3;
constexpr int most_tokens = 64;  // of a step

struct Request {
  int prompt;
  int cached = 0;
};

int page_of(int sequence, int index) { return index * batch + sequence; }

/// A step takes what fits of each prompt, and one token of a request that is past it.
struct Step {
  explicit Step(std::vector<Request>& requests) {
    int token = 0;
    for (int sequence = 0; Request & request : requests) {
      const int end = std::min(token + std::max(request.prompt - request.cached, 1), most_tokens);
      for (; token < end; ++token, ++request.cached) {
        positions[token] = request.cached;
        slots[token] = page_of(sequence, request.cached / page_size) * page_size + request.cached % page_size;
      }
      offsets.push_back(token);
      lengths.push_back(request.cached);
      ++sequence;
    }
  }

  /// In place of a projection: queries and keys of zero, and a value that is the token's position.
  std::vector<kjit::bf16> projected() const {
    std::vector<kjit::bf16> packed;
    for (const int position : positions) {
      packed.insert(packed.end(), packed_width - kv_heads * dim, kjit::bf16{0.0});
      packed.insert(packed.end(), std::size_t{kv_heads} * dim, kjit::bf16{1.0 * position});
    }
    return packed;
  }

  std::vector<int> offsets{0};
  std::vector<int> lengths;
  std::vector<int> positions = std::vector(most_tokens, 0);
  std::vector<int> slots = std::vector(most_tokens, -1);  // padding is not stored
};

}  // namespace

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
  const auto attention = kjit::PrefillAttention::compile(
      compiler, {.query_heads = query_heads, .kv_heads = kv_heads, .head_dim = dim, .page_size = page_size});

  const kjit::Pool& pool = gpu.pool();
  auto packed = pool.allocate<kjit::bf16>(stream, {most_tokens, packed_width});
  auto query = pool.allocate<kjit::bf16>(stream, {most_tokens, query_heads, dim});
  auto output = pool.allocate<kjit::bf16>(stream, query.shape());
  auto keys = pool.allocate<kjit::bf16>(stream, {batch * pages_each, kv_heads, page_size, dim});
  auto values = pool.allocate<kjit::bf16>(stream, keys.shape());
  auto positions = pool.allocate<int>(stream, {most_tokens});
  auto slots = pool.allocate<int>(stream, {most_tokens});
  auto offsets = pool.allocate<int>(stream, {batch + 1});
  auto lengths = pool.allocate<int>(stream, {batch});
  auto page_table = pool.allocate<int>(stream, {batch, pages_each});
  std::vector<int> pages(page_table.size());
  for (int i = 0; i < batch * pages_each; ++i) pages[i] = page_of(i / pages_each, i % pages_each);
  page_table.upload(stream, pages);

  kjit::PrefillAttention::Args attend{.query = query,
                                      .key_cache = keys,
                                      .value_cache = values,
                                      .output = output,
                                      .offsets = offsets,
                                      .lengths = lengths,
                                      .page_table = page_table};
  auto workspace = pool.allocate<std::uint8_t>(stream, {attention.workspace_bytes(attend)});
  attend.workspace = workspace;

  const kjit::Graph graph = kjit::Graph::capture(stream, [&] {
    qkv.execute(stream, {.packed = packed,
                         .query = query,
                         .positions = positions,
                         .key_cache = keys,
                         .value_cache = values,
                         .slots = slots});
    attention.execute(stream, attend);
  });

  std::vector<Request> requests{{5}, {100}, {40}};
  for (int turn = 0; turn < 4; ++turn) {
    const Step step{requests};
    packed.upload(stream, step.projected());
    positions.upload(stream, step.positions);
    slots.upload(stream, step.slots);
    offsets.upload(stream, step.offsets);
    lengths.upload(stream, step.lengths);
    graph.launch(stream);

    // All keys weigh the same, so a token gets the mean of the positions up to its own.
    const std::vector<kjit::bf16> results = output.to_host(stream);
    for (int token = 0; token < step.offsets.back(); ++token) {
      if (2 * static_cast<float>(results[std::size_t{query_heads} * dim * token]) !=
          1.0 * step.positions[token])
        throw kjit::Error{"a token's result is not the mean of its values"};
    }
    for (int i = 0; i < batch; ++i)
      std::cout << step.offsets[i + 1] - step.offsets[i] << " new of " << step.lengths[i]
                << (i + 1 < batch ? ", " : "\n");
  }
} catch (const kjit::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
