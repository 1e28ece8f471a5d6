// The tiles of a product. The weights' rows are the tensor cores' long side, and the tokens their short one.
//
// A block takes a run of a matrix's outputs, in bands of 16. A band is one strip of 16 rows, or with a gate
// two. A piece is 1,024 inputs of a strip, and each worker multiplies one slice of it.
//
// A token's chosen experts make one matrix: the first layer's one below the other, and the second's as
// `parts` side by side, each with pieces of its own. Such a matrix is `routed`. The tokens take turns in each
// pass, and each keeps its own column of the sums.
#pragma once

#include "../common/chunk.cuh"
#include "../common/mma.cuh"
#include "../quant/layout.h"
#include "block.cuh"

namespace kjit::device::megakernel {

KJIT_CONSTANT int token_tiles = ceil_div(Config::width, 8);
KJIT_CONSTANT int run_inputs = 32;
KJIT_CONSTANT int slice_runs = slice_inputs / run_inputs;

/// A slice of all tokens' inputs: for each run of them and each eight tokens, two right-hand sides.
using InputSlice = Array<Array<Array<u32, 4>, token_tiles>, slice_runs>;

/// A strip's sums for all tokens.
using StripSums = Array<MatrixC, token_tiles>;

/// Adds `sums`, whose upper and lower rows have these scales.
inline void add_scaled(MatrixC& total, const MatrixC& sums, float upper, float lower) {
#pragma unroll
  for (int i = 0; i < 4; ++i) total[i] = fmaf(sums[i], i < 2 ? upper : lower, total[i]);
}

struct Strip {
  int first_output;
  int half;  // with a gate, 1 for the up rows
  int rows;  // none if it is not positive
};

/// The outputs whose sums the workers hold at once.
template <class Spec>
struct Pass {
  KJIT_CONSTANT int halves = Spec::gated ? 2 : 1;
  KJIT_CONSTANT int strips = Spec::bands * halves;
  KJIT_CONSTANT int most_outputs = Spec::bands * strip_rows;
  KJIT_CONSTANT int part_inputs = Spec::inputs / Spec::parts;
  KJIT_CONSTANT int part_pieces = ceil_div(part_inputs, piece_inputs);
  KJIT_CONSTANT int pieces = Spec::parts * part_pieces;  // of a strip
  KJIT_CONSTANT bool in_turns = Spec::routed && !lone_token;

  /// Calls `visit` with each of this block's.
  template <class Visit>
  static void for_each(const Visit& visit) {
    const int taker = block_index() - Spec::first_block;
    if (Spec::first_block > 0 && taker < 0) return;
    const Share share = Share::of(Spec::outputs, Spec::outputs_per_block, taker);
#pragma unroll 1
    for (int done = 0; done < Spec::outputs_per_block && done < share.count; done += most_outputs) {
      const int left = share.count - done;
      visit(Pass{{share.first + done, min(left, most_outputs)},
                 done == 0,
                 Spec::outputs_per_block <= most_outputs || left <= most_outputs});
    }
  }

  /// Calls `visit` with this one, for each token if they take turns.
  template <class Visit>
  void for_each_turn(const Block& block, const Visit& visit) const {
    if constexpr (in_turns) {
#pragma unroll 1
      for (int own = 0; own < block.token_count(); ++own) {
        const bool ends = own == block.token_count() - 1;
        visit(Pass{outputs, first && own == 0, last && ends, own, ends ? 0 : own + 1});
      }
    } else {
      visit(*this);
    }
  }

  // Of a piece.
  static int part_of(u32 piece) { return Spec::parts == 1 ? 0 : piece / part_pieces; }
  static int in_part(int piece) { return piece - part_of(piece) * part_pieces; }
  static int first_input(int piece) { return part_of(piece) * part_inputs + in_part(piece) * piece_inputs; }

  static int inputs_of(int piece) {
    return part_inputs % piece_inputs == 0 || in_part(piece) < part_pieces - 1 ? piece_inputs
                                                                               : part_inputs % piece_inputs;
  }

  static bool has_slice(int piece, int warp) {
    return inputs_of(piece) == piece_inputs || warp * slice_inputs < part_inputs % piece_inputs;
  }

  /// Where a strip's piece is stored: in which matrix of a stack, and from which of its outputs on.
  struct Stored {
    int matrix;
    int first_output;
  };

  Stored stored(const Block& block, Strip own, int piece) const {
    if constexpr (!Spec::routed) return {0, own.first_output};
    const u32 first = own.first_output;
    return {block.shared.picks[token][part_of(piece) + first / Spec::matrix_outputs].expert,
            static_cast<int>(first % Spec::matrix_outputs)};
  }

  Strip strip(int index) const {
    const int before = index / halves * strip_rows;
    return {outputs.first + before, index % halves, min(outputs.count - before, strip_rows)};
  }

  bool has_strip(int index) const { return Spec::whole_passes || strip(index).rows > 0; }

  Share outputs;
  bool first;
  bool last;
  int token = 0;  // whose experts these are
  int next_token = 0;
};

/// The four outputs of one token that a thread finishes. Neighbouring threads have the tokens of one four.
struct OwnOutputs {
  OwnOutputs(const Block& block, Share outputs, u32 thread = fresh_thread())
      : token{static_cast<int>(thread % Config::width)},
        in_pass{min(static_cast<int>(thread / Config::width * 4), outputs.count - 4)},
        first{outputs.first + in_pass},
        wanted{thread / Config::width * 4 < outputs.count && token < block.token_count()} {}

  static bool any_in(int warp, Share outputs) { return warp * warp_size / Config::width * 4 < outputs.count; }

  int token;
  int in_pass;
  int first;
  bool wanted;
};

}  // namespace kjit::device::megakernel
