// What the host and the megakernel share, for both the host compiler and NVRTC.
#pragma once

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
  max_steps = 256,  // in a launch
  max_end_tokens = 16,
};

/// 32 bits on their way from one block to others, below the number of the phase that sent them.
using Packet = unsigned long long;

constexpr Packet packet(unsigned phase, unsigned bits) { return Packet{phase} << 32 | bits; }
constexpr unsigned phase_of(Packet sent) { return static_cast<unsigned>(sent >> 32); }
constexpr unsigned bits_of(Packet sent) { return static_cast<unsigned>(sent); }

/// Weights are bf16 unless they are floats, and null where a model has none.
struct Matrix {
  const void* weight;
  const void* bias;
};

struct AttentionLayer {
  const void* query_norm;
  const void* key_norm;
  void* keys;
  void* values;
};

struct DeltaLayer {
  const void* taps;
  const float* a_log;
  const float* dt_bias;
  const float* output_norm;
  void* recent;
  float* state;
};

struct Layer {
  const void* mixer_norm;
  Matrix mixer_in;
  Matrix mixer_out;
  const void* mlp_norm;
  Matrix mlp_in;
  Matrix mlp_out;
  union {
    AttentionLayer attention;
    DeltaLayer delta;
  };
  bool attends;
};

/// A head's attention over one split of the keys: its sums, the level and the weight, in whole sectors.
constexpr int record_packets(int head_dim) { return head_dim + 4; }

/// What each phase sends. One place of each is enough, since a block can come to write it again only through
/// the results of all that read it.
struct Channels {
  Packet* hidden;
  Packet* projected;  // a mixer's inputs
  Packet* partials;   // [splits, query heads, a record]
  Packet* mixed;      // a mixer's outputs
  Packet* inner;      // of the MLP
  Packet* ballots;    // [2, blocks + 1, 2]: steps take turns, since here every block sends and reads at once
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

constexpr int max_phases(int layers) { return 6 * layers + 2; }

struct Params {
  const Layer* layers;
  const void* embedding;
  const void* norm;
  const void* head;
  float* logits;
  int* counters;  // as the composed engine keeps them
  int context;    // the rows of a KV head's cache

  Channels channels;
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
