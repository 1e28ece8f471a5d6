// The two ways by which a projection's inputs reach the workers' registers. Both give the same bits.
#pragma once

#include "publish.cuh"

namespace kjit::device::megakernel {

/// From shared memory. `start(tile)` is where it starts for the thread's token among each eight.
template <class Start>
InputSlice read_slice(const Start& start, int lane) {
  InputSlice x;
#pragma unroll
  for (int i = 0; i < slice_runs * token_tiles; ++i) {
    const bf16* own = start(i % token_tiles) + i / token_tiles * run_inputs + lane % 4 * 8;
    x[i / token_tiles][i % token_tiles] =
        __builtin_bit_cast(Array<u32, 4>, *reinterpret_cast<const uint4*>(own));
  }
  return x;
}

/// While they are few, every block gathers all tokens' inputs for itself.
template <class Spec, class Source, bool Streamed = Spec::streamed>
class Inputs {
  using OwnTeam = Team<larger(worker_threads / Config::width, warp_size)>;
  using Rows = bf16[Config::width][Spec::input_pitch];
  KJIT_CONSTANT int teams = worker_threads / OwnTeam::threads;

 public:
  Inputs(const Block& block, int lane) : rows_{block.scratch<Rows>()}, warp_{block.warp}, lane_{lane} {}

  void await(Block& block, const Source& source) const {
    const bool leads = block_index() == Spec::first_block;
#pragma unroll 1
    for (int token = lone_token ? 0 : warp_ * teams / workers; token < block.token_count(); token += teams) {
      gather_padded<Spec>(source, OwnTeam{block, token, leads}, rows_[token]);
      if (teams == Config::width) break;
    }
    sync_workers();
  }

  InputSlice slice(int /*turn*/, int piece) const {
    const int first = Pass<Spec>::first_input(piece) + warp_ * slice_inputs;
    return read_slice([&](int tile) { return rows_[(tile * 8 + lane_ / 4) % Config::width] + first; }, lane_);
  }

  void fetch_next(int /*turn*/, int /*piece*/, Pass<Spec> /*pass*/) const {}

 private:
  Rows& rows_;
  int warp_;
  int lane_;
};

/// Many have been published. A worker needs only its own slices, so it loads them straight into its
/// registers, `Spec::depth` ahead.
template <class Spec, class Place>
class Inputs<Spec, Place, true> {
  KJIT_CONSTANT int pieces = Pass<Spec>::pieces;

  /// Inputs that are loaded again for each token's turn are that token's alone.
  KJIT_CONSTANT bool follows = Pass<Spec>::in_turns && pieces > Spec::depth;

 public:
  /// Past the last token, that one stands in.
  Inputs(const Block& block, int lane) : warp_{block.warp} {
#pragma unroll
    for (int tile = 0; tile < token_tiles; ++tile) {
      own_[tile] = Place::row(block, follows ? 0 : min(8 * tile + lane / 4, block.token_count() - 1)) +
                   block.warp * slice_inputs + lane % 4 * 8;
      asm volatile("" : "+l"(own_[tile]));  // or each fetch would work it out again
    }
  }

  void await(const Block& block, const Place& /*place*/) {
    Place::await(block);
#pragma unroll
    for (int turn = 0; turn < Spec::depth; ++turn) fetch(turn, turn, 0);
  }

  const InputSlice& slice(int turn, int /*piece*/) const { return ahead_[turn]; }

  /// Once that piece is done with.
  void fetch_next(int turn, int piece, Pass<Spec> pass) {
    const bool in_pass = piece + Spec::depth < pieces;
    if (pieces > Spec::depth && (in_pass || !pass.last))
      fetch(turn, in_pass ? piece + Spec::depth : turn, in_pass ? pass.token : pass.next_token);
  }

 private:
  void fetch(int turn, int piece, int token) {
    const int first = (follows ? token * padded_inputs<Spec> : 0) + Pass<Spec>::first_input(piece);
    if (!Pass<Spec>::has_slice(piece, warp_)) return;
#pragma unroll
    for (int i = 0; i < slice_runs * token_tiles; ++i) {
      Array<u32, 4>& x = ahead_[turn][i % slice_runs][i / slice_runs];
      asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "l"(own_[i / slice_runs] + first + i % slice_runs * run_inputs)
                   : "memory");
    }
  }

  int warp_;
  Array<const bf16*, token_tiles> own_;
  Array<InputSlice, Spec::depth> ahead_{};
};

}  // namespace kjit::device::megakernel
