// What the host and the megakernel share, for both the host compiler and NVRTC.
#pragma once

#include "../models/page.h"

namespace kjit::device::megakernel {

enum : int {
  workers = 8,  // warps that compute; one more loads for them
  worker_threads = 32 * workers,
  block_threads = worker_threads + 128,  // the loader and three idle warps lend the workers registers
  stage_rows = 8,
  stage_columns = 128 * workers,
  stage_bytes = 2 * stage_rows * stage_columns,
  pass_rows = 128,  // of a block's share of a matrix, whose sums shared memory holds at once
  least_stages = 8,
  attention_warps = 4,
  max_steps = page_tokens,  // in a launch, which stays in one page
  max_end_tokens = 16,
};

/// 32 bits on their way from one block to others, below the number of the phase that sent them.
using Packet = unsigned long long;

constexpr Packet packet(unsigned phase, unsigned bits) { return Packet{phase} << 32 | bits; }
constexpr unsigned phase_of(Packet sent) { return static_cast<unsigned>(sent >> 32); }
constexpr unsigned bits_of(Packet sent) { return static_cast<unsigned>(sent); }

/// A step is a list of phases. Each is the number of its kind, and then its operands.
using Word = unsigned long long;

enum : int { end_of_list = -1 };

// Operands. Weights are bf16 unless they are floats, and null where a model has none.

struct Matrix {
  const void* weight;
  const void* bias;
};

struct NormOperands {
  const void* norm;
};

struct PostNormOperands {
  const void* post_norm;
};

struct ConvolutionOperands {
  const void* taps;
  void* recent;
};

struct AttentionOperands {
  const void* query_norm;
  const void* key_norm;
  void* keys;
  void* values;
  const int* page_table;
};

struct DeltaOperands {
  const float* a_log;
  const float* dt_bias;
  float* state;
};

/// A head's attention over one split of the keys: its sums, the level and the weight, in whole sectors.
constexpr int record_packets(int head_dim) { return head_dim + 4; }

/// What each phase sends. One place of each is enough, since a block can come to write it again only through
/// the results of all that read it.
enum Channel : int {
  no_channel = -1,
  hidden_channel,
  projected_channel,  // a mixer's inputs
  partials_channel,   // [splits, query heads, a record]
  mixed_channel,      // a mixer's outputs
  inner_channel,      // of the MLP
  ballots_channel,    // [2, blocks + 1, 2]: steps take turns, since here every block sends and reads at once
  carried_channel,    // and the next, in turns: the hidden state, while `hidden_channel` has what is added to
                      // it
  channel_count = carried_channel + 2,
};

/// In the host's memory, which both sides use while the kernel runs. Its packets bear the launch's
/// `last_phase`.
struct Mailbox {
  Packet allowed_steps;      // the host may raise it; the kernel ends rather than wait for that
  Packet tokens[max_steps];  // each step's, as it begins
};

enum class Phase : int { none, embed, mixer_in, attend, merge, recur, mixer_out, mlp_in, mlp_out, head };

/// One block's time in one phase, in nanoseconds. What a phase does not wait for stays zero.
struct Span {
  unsigned long long begin;
  unsigned long long has_weights;
  unsigned long long has_inputs;
  unsigned long long end;
  Phase phase;
};

struct Params {
  const Word* phases;
  float* logits;

  Packet* channels[channel_count];
  int* gave_up;  // set by a block that has waited too long, for the others to see
  int* spoilt;   // and then this, for the host
  Mailbox* mailbox;

  const int* drawn;  // the first token, if `token` is negative
  int token;
  int position;
  int steps;  // at most
  int end_tokens[max_end_tokens];
  unsigned last_phase;  // of earlier launches
  Span* timeline;       // [phases, blocks] of a single step, or null
};

}  // namespace kjit::device::megakernel
