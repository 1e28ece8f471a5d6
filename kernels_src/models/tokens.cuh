// The small kernels around a pass.

#include "../common/dependent_launch.cuh"
#include "../common/norm.cuh"
#include "page.h"
#include "tokens.h"

using namespace kjit::device;

inline int thread_in_grid() { return blockIdx.x * blockDim.x + threadIdx.x; }

/// Fills in what the host did not know when it planned the pass, with a thread for each sequence.
extern "C" __global__ void take_drawn(const PassInputs p, const int* drawn) {
  const int sequence = thread_in_grid();
  if (sequence >= p.sequences) return;
  const int first = p.offsets[sequence];
  const int shift = resolved(p.shifts[sequence], drawn);
  p.lengths[sequence] += shift;
  if (p.own_lengths != nullptr) p.own_lengths[sequence] += shift;
  p.slots[sequence] = resolved(p.slots[sequence], drawn);
  for (int i = first; i < min(p.offsets[sequence + 1], first + max_drawn_tokens); ++i) {
    p.tokens[i] = resolved(p.tokens[i], drawn);
    if (shift == 0) continue;
    const int position = p.positions[i] += shift;
    for (int start = 0; start < p.groups * p.group_pitch; start += p.group_pitch)
      p.places[start + i] =
          p.table[start + sequence * p.pages + position / page_tokens] * page_tokens + position % page_tokens;
  }
}

extern "C" __global__ void shift_rows(SampledRow* rows, int count, const int* drawn) {
  if (const int row = thread_in_grid(); row < count) rows[row].position += resolved(rows[row].shift, drawn);
}

extern "C" __global__ void verify_drafts(const SampledRow* rows, int count, int* drawn, int pitch,
                                         int* report) {
  wait_for_previous_kernel();
  if (const int row = thread_in_grid(); row < count && rows[row].earlier == 0)
    verify(rows, row, drawn, pitch, report);
}

/// Makes the `sample` op's counts, with a block for each history. The drafts before its row count as
/// generated.
extern "C" __global__ void count_tokens(const History* histories, const int* tokens, const SampledRow* rows,
                                        const int* drawn, int* counts, int vocabulary) {
  const History own = histories[blockIdx.x];
  counts += i64{own.row} * vocabulary;
  const auto for_each = [](int first, int last, const auto& visit) {
    for (int i = first + threadIdx.x; i < last; i += blockDim.x) visit(i);
    __syncthreads();
  };
  const auto generated = [&](int i) {
    return i < own.end ? tokens[i] : max(resolved(rows[own.row - 1 - (i - own.end)].draft, drawn), 0);
  };
  const int end = own.end + rows[own.row].earlier;
  for_each(0, vocabulary, [&](int token) { counts[token] = 0; });
  for_each(own.begin, own.generated, [&](int i) { counts[tokens[i]] = -1; });
  for_each(own.generated, end, [&](int i) { counts[generated(i)] = 0; });
  for_each(own.generated, end, [&](int i) { atomicAdd(&counts[generated(i)], 1); });
}

/// A block for each row. The host's rows start with a word that says whether the rest counts.
extern "C" __global__ void take_masks(const u32* of_host, u32* masks, int words) {
  const u32* own = of_host + i64{blockIdx.x} * (1 + words);
  const bool is_masked = own[0] != 0;
  for (int i = threadIdx.x; i < words; i += blockDim.x)
    masks[i64{blockIdx.x} * words + i] = is_masked ? own[1 + i] : ~0U;
}

/// No two name the same logit.
extern "C" __global__ void bias_logits(Bias* biases, int count, float* logits, i64 pitch, bool undo) {
  if (thread_in_grid() >= count) return;
  Bias& bias = biases[thread_in_grid()];
  float& logit = logits[bias.row * pitch + bias.token];
  logit = undo ? bias.before : (bias.before = logit) + bias.value;
}

/// Numbers tokens or experts from a rank's first, so that the others' are out of range.
extern "C" __global__ void count_from(int* ids, int count, int first) {
  if (const int index = thread_in_grid(); index < count) ids[index] -= first;
}

/// Unlike a copy, a graph of kernels can hold it.
extern "C" __global__ void copy_chunks(uint4* to, const uint4* from, int count) {
  if (const int index = thread_in_grid(); index < count) to[index] = from[index];
}

/// Of the token before, or -1.
inline int previous_place(const PassInputs& p, int token) {
  const int position = p.positions[token];
  if (position <= 0) return -1;
  if (position % page_tokens != 0) return p.places[token] - 1;
  int sequence = 0;
  while (p.offsets[sequence + 1] <= token) ++sequence;
  return (p.table[sequence * p.pages + position / page_tokens - 1] + 1) * page_tokens - 1;
}

/// A block for each token and part.
extern "C" __global__ void __launch_bounds__(gather_threads)
    gather_rows(const __grid_constant__ GatherParams p) {
  __shared__ float terms[gather_threads];
  allow_next_kernel();
  wait_for_previous_kernel();
  const GatheredPart& part = p.parts[blockIdx.y];
  const int token = blockIdx.x;
  const int row = part.from == RowSource::tap              ? token
                  : part.from == RowSource::previous       ? previous_place(p.pass, token)
                  : p.pass.tokens[token] < part.table_rows ? p.pass.tokens[token]
                                                           : -1;
  const i64 place = p.to_pages ? p.pass.places[token] : token;
  if (place < 0) return;
  using Eight = Chunk<bf16>;
  const int chunks = part.width / Eight::size;
  const auto read = [&](int i) {
    return row < 0 ? Eight{} : static_cast<const Eight*>(part.rows)[i64{row} * chunks + i];
  };
  float squares = 0;
  for (int i = threadIdx.x; part.norm != nullptr && i < chunks; i += gather_threads) {
    const Eight x = read(i);
    for (int e = 0; e < Eight::size; ++e) squares = fmaf(x[e], x[e], squares);
  }
  const float scale = rsqrtf(group_sum<gather_threads>(squares, terms) / part.width + part.epsilon);
  Eight* y = static_cast<Eight*>(p.y) + place * p.pitch / Eight::size;
  for (int before = 0; before < blockIdx.y; ++before) y += p.parts[before].width / Eight::size;
  for (int i = threadIdx.x; i < chunks; i += gather_threads) {
    const Eight* weights = static_cast<const Eight*>(part.norm);
    y[i] = weights == nullptr ? read(i)
           : part.one_plus    ? scaled<true>(read(i), scale, weights[i])
                              : scaled<false>(read(i), scale, weights[i]);
  }
}

/// A row for each `blockIdx.y`.
extern "C" __global__ void spread_logits(const DraftLogits from, float* to, int vocabulary, i64 pitch) {
  allow_next_kernel();
  wait_for_previous_kernel();
  if (const int token = thread_in_grid(); token < vocabulary)
    to[blockIdx.y * pitch + token] = from.at(blockIdx.y, token);
}
