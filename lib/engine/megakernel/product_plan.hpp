// How the megakernel's blocks and workers cut up a projection's matrices. This needs no GPU.
#pragma once

#include <span>

#include <kjit/jit/config.hpp>

#include "engine/megakernel/block_room.hpp"
#include "model/steps.hpp"

namespace kjit::models {

/// Whether one block gathers each token's inputs for all, in a pass of up to `width` tokens.
bool are_published(int inputs, BlockRoom room, int width);

/// The elements that a token's inputs take in shared memory.
int input_pitch(const Source& matrix, int inputs);

/// kernels_src/megakernel/tiles.cuh has the terms.
struct ProductPlan {
  /// A plan for each of a projection's slabs. They share the blocks by their bytes. A `routed` one has a
  /// token's experts, from a stack.
  static std::vector<ProductPlan> of(const Projection& step, BlockRoom room, int blocks, int width,
                                     bool routed = false);

  int takers() const;

  void configure(Config& spec) const;

  int first_output = 0;  // among the projection's
  int outputs = 0;
  int matrix_outputs = 0;  // of one that is stored
  int inputs = 0;
  int parts = 1;
  bool routed = false;
  bool gated = false;
  int first_block = 0;
  int outputs_per_block = 0;

  int bands = 0;              // in a pass
  bool whole_passes = false;  // none lacks a band
  int stage_pieces = 1;
  int depth = 0;  // pieces of a strip in one turn of the loop
  int held = 0;   // slices of weights in registers at once

  int sums_offset = 0;
  int scratch_bytes = 0;
};

}  // namespace kjit::models
