// Around `latent_attention`. Each head's part of the expansion takes its query to the latents' space, and its
// output back.

#include "../common/dependent_launch.cuh"
#include "../common/finite.cuh"
#include "../common/mma.cuh"
#include "../common/norm.cuh"
#include "../common/rotary.cuh"
#include "latent.h"

namespace kjit::device {

KJIT_CONSTANT int key_dim = Config::latent_dim + Config::rotary_dim;

inline Chunk<bf16> chunk_at(const bf16* first) { return *reinterpret_cast<const Chunk<bf16>*>(first); }

/// A block caches one token's key, and rotates its queries.
extern "C" __global__ void __launch_bounds__(latent_threads)
    prepare_latents(const __grid_constant__ LatentParams p) {
  constexpr int chunks = Config::rotary_dim / Chunk<bf16>::size;
  constexpr int at_once = latent_threads / chunks;
  const int token = blockIdx.x;
  const int chunk = threadIdx.x % chunks;
  ChunkRotator<Config> rotator;
  rotator.prepare(chunk);
  allow_next_kernel();
  wait_for_previous_kernel();
  if (p.places[token] < 0) return;
  const bf16* key = p.keys.row<const bf16>(token, 0);
  bf16* cached = static_cast<bf16*>(p.cache) + i64{p.places[token]} * key_dim;

  bool flawed = false;
  if (warp_index() == latent_threads / warp_size - 1) {
    using Slice = RowSlice<bf16, Config::latent_dim, warp_size>;
    Slice latent = Slice::load(key, lane_index(), true);
    const Slice weight = Slice::load(static_cast<const bf16*>(p.norm), lane_index(), true);
    const float scale = inverse_rms(latent, Config::epsilon);
#pragma unroll
    for (int c = 0; c < Slice::count; ++c)
      latent.chunks[c] = scaled<false>(latent.chunks[c], scale, weight.chunks[c]);
    latent.store(cached, lane_index(), true);
    flawed = !is_finite(latent);
  }

  rotator.seek(p.positions[token]);
#pragma unroll 1
  for (int head = threadIdx.x / chunks; threadIdx.x < at_once * chunks && head <= Config::heads;
       head += at_once) {
    const bool is_key = head == Config::heads;
    const auto* from = reinterpret_cast<const Chunk<bf16>*>(
        is_key ? key + Config::latent_dim : p.queries.row<const bf16>(token, head) + Config::plain_dim);
    bf16* to = (is_key ? cached : p.absorbed.row<bf16>(token, head)) + Config::latent_dim;
    store_whole(to + chunk * Chunk<bf16>::size, rotator.apply(from[chunk], from));
  }

  // The latent is the value too, where a NaN would reach earlier tokens. The rotated part is only a key.
  if (__syncthreads_or(flawed) == 0) return;
  for (int dim = threadIdx.x; dim < key_dim; dim += latent_threads)
    cached[dim] = from_float<bf16>(dim < Config::latent_dim ? 0 : not_a_number());
}

/// A warp's tile of one head's y = x W, or x Wᵀ, in steps of 32 inputs. A thread loads and stores eight
/// neighbours, so it deals inputs and outputs to the tensor cores in an order of its own.
template <int Inputs, bool Transposed>
class HeadProduct {
  using Blocks = Array<Chunk<bf16>, 4>;  // for each block of outputs, a word for each of inputs

 public:
  /// From this row of the head's part of the expansion on.
  HeadProduct(const LatentParams& p, int first_row)
      : weights_{static_cast<const bf16*>(p.expansion) +
                 (head() * (Config::plain_dim + Config::value_dim) + first_row) * Config::latent_dim},
        tokens_{p.tokens} {}

  void run(const InputRows& x, const OutputRows& y) const {
    allow_next_kernel();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int first = blockIdx.x * head_tile_tokens; first < min(tokens_, (blockIdx.x + 1) * head_tile_tokens);
         first += 16) {
      Array<MatrixC, 4> sums{};
#pragma unroll 8
      for (int input = 0; input < Inputs; input += 32) {
        const auto own = [&](int half) {
          return chunk_at(x.row<const bf16>(min(first + 8 * half + quad(), tokens_ - 1), head()) + input +
                          8 * quad_lane());
        };
        const Chunk<bf16> upper = own(0);
        const Chunk<bf16> lower = own(1);
        const Blocks weights = weights_at(input);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int word = i / 4 * 2;
          multiply_add<bf16>(
              sums[i % 4],
              {upper.words[word], lower.words[word], upper.words[word + 1], lower.words[word + 1]},
              {weights[i % 4].words[word], weights[i % 4].words[word + 1]});
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Chunk<bf16>::Floats outputs;
#pragma unroll
        for (int i = 0; i < 8; ++i) outputs[i] = sums[i / 2][2 * half + i % 2];
        if (const int token = first + 8 * half + quad(); token < tokens_)
          store_whole(y.row<bf16>(token, head()) + first_output() + 8 * quad_lane(),
                      Chunk<bf16>::round(outputs));
      }
    }
  }

 private:
  static int head() { return blockIdx.z; }
  static int first_output() { return blockIdx.y * head_tile_outputs; }

  Blocks weights_at(int input) const {
    const bf16* corner = weights_ + (Transposed ? first_output() * Config::latent_dim + input
                                                : input * Config::latent_dim + first_output());
    Blocks stored;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      stored[i] =
          chunk_at(corner + (quad() / 2 * 8 + 2 * i + quad() % 2) * Config::latent_dim + 8 * quad_lane());
    if constexpr (Transposed) return stored;
    Blocks turned;
#pragma unroll
    for (int i = 0; i < 16; ++i) turned[i / 4].words[i % 4] = transpose_block(stored[i % 4].words[i / 4]);
    return turned;
  }

  const bf16* weights_;
  int tokens_;
};

extern "C" __global__ void absorb_queries(const __grid_constant__ LatentParams p) {
  HeadProduct<Config::plain_dim, false>{p, 0}.run(p.queries, p.absorbed);
}

extern "C" __global__ void expand_outputs(const __grid_constant__ LatentParams p) {
  HeadProduct<Config::latent_dim, true>{p, Config::plain_dim}.run(p.attended, p.outputs);
}

}  // namespace kjit::device
