// Carries the state through prepared chunks. Its columns are independent, so a warp keeps 16 of them in
// registers. All is transposed, which makes each product's result the next one's left-hand side.
#pragma once

#include "../common/shared_tile.cuh"
#include "gates.cuh"

namespace kjit::device {

/// Sums as two bf16 operands, which between them keep 16 bits.
struct SplitOperand {
  explicit SplitOperand(const MatrixC* sums) : high{as_operand<bf16>(sums)} {
    MatrixC rest[2];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      rest[i / 4][i % 4] = sums[i / 4][i % 4] - to_float(bf16{static_cast<u16>(high[i / 2] >> i % 2 * 16)});
    low = as_operand<bf16>(rest);
  }

  void multiply(MatrixC* sums, const Array<MatrixB, 2>& halves) const {
    multiply_add<bf16>(sums, low, halves);
    multiply_add<bf16>(sums, high, halves);
  }

  MatrixA high;
  MatrixA low;
};

template <class Config>
class ChunkScan {
  KJIT_CONSTANT int threads = Config::warps * warp_size;
  KJIT_CONSTANT int block_columns = Config::warps * 16;
  KJIT_CONSTANT int strips = ceil_div(Config::value_dim, block_columns);

  /// The warp's columns by the chunk's tokens.
  using PerToken = Array<MatrixC, delta_chunk / 8>;

  struct Stage {
    using Keys = SharedTile<delta_chunk, Config::key_dim>;
    using Values = SharedTile<delta_chunk, block_columns>;
    using Matrices = SharedTile<DeltaChunk::matrices * delta_chunk, delta_chunk>;
    using Factors = SharedTile<1, sizeof(DeltaChunk::Factors) / 2>;
    KJIT_CONSTANT int bytes = 2 * Keys::bytes + Values::bytes + Matrices::bytes + Factors::bytes;
    static_assert(2 * bytes == Config::shared_bytes);

    explicit Stage(int chunk) : keys{dynamic_shared_address() + chunk % 2 * bytes} {}

    Keys keys;
    Keys queries{keys.address + Keys::bytes};
    Values values{queries.address + Keys::bytes};
    Matrices matrices{values.address + Values::bytes};
    Factors factors{matrices.address + Matrices::bytes};
  };

 public:
  explicit ChunkScan(const DeltaRuleParams& p) : p_{p} {}

  void run() {
    load(0);
    for_each_state([](float& own, const float& stored) { own = stored; });
#pragma unroll 1
    for (int chunk = 0; chunk * delta_chunk < p_.tokens; ++chunk) {
      wait_for_copies<0>();
      __syncthreads();
      if ((chunk + 1) * delta_chunk < p_.tokens) load(chunk + 1);
      if (column_ < Config::value_dim) advance(chunk);
    }
    for_each_state([](const float& own, float& stored) { stored = own; });
  }

 private:
  template <class Visit>
  void for_each_state(const Visit& visit) {
    if (column_ >= Config::value_dim) return;
#pragma unroll
    for (int i = 0; i < 4 * state_.size; ++i) {
      float* row = p_.state.row<float>(head_, i / 4 * 8 + 2 * quad_lane() + i % 2);
      visit(state_[i / 4][i % 4], row[column_ + i / 2 % 2 * 8 + quad()]);
    }
  }

  void load(int chunk) const {
    const Stage stage{chunk};
    const int first = chunk * delta_chunk;
    const int left = p_.tokens - first;
    const int key_head = key_head_of<Config>(head_);
    const DeltaChunk& prepared = p_.chunks[i64{chunk} * Config::value_heads + head_];
    stage.keys.template load<threads>(p_.key.row<const bf16>(first, key_head), p_.key.outer_stride, left);
    stage.queries.template load<threads>(p_.query.row<const bf16>(first, key_head), p_.query.outer_stride,
                                         left);
    stage.values.template load<threads>(p_.value.row<const bf16>(first, head_) + first_column_,
                                        p_.value.outer_stride, left, Config::value_dim - first_column_);
    stage.matrices.template load<threads>(prepared.matrix[0][0], delta_chunk);
    stage.factors.template load<threads>(reinterpret_cast<const u16*>(&prepared.factors), 0);
    commit_copies();
  }

  static void scale(PerToken& sums, const float* factors) {
#pragma unroll
    for (int i = 0; i < 4 * sums.size; ++i)
      sums[i / 4][i % 4] *= factors[i / 4 * 8 + 2 * quad_lane() + i % 2];
  }

  /// sums += a times the transpose of a lower triangular matrix.
  static void multiply_triangle(PerToken& sums, const PerToken& a, const Stage& stage, int high_matrix) {
#pragma unroll
    for (int j = 0; j < delta_chunk; j += 16) {
      const SplitOperand part{&a[j / 8]};
#pragma unroll
      for (int i = j; i < delta_chunk; i += 16) {
        const int row = high_matrix * delta_chunk + i;
        multiply_add<bf16>(&sums[i / 8], part.high, stage.matrices.by_rows(row + delta_chunk, j));
        part.multiply(&sums[i / 8], stage.matrices.by_rows(row, j));
      }
    }
  }

  void advance(int chunk) {
    const Stage stage{chunk};
    const auto& factors =
        *reinterpret_cast<const DeltaChunk::Factors*>(shared_pointer(stage.factors.address));
    PerToken misses{};
    PerToken outputs{};
#pragma unroll
    for (int d = 0; d < Config::key_dim; d += 16) {
      const SplitOperand state{&state_[d / 8]};
#pragma unroll
      for (int t = 0; t < delta_chunk; t += 16) {
        state.multiply(&misses[t / 8], stage.keys.by_rows(t, d));
        state.multiply(&outputs[t / 8], stage.queries.by_rows(t, d));
      }
    }
    scale(misses, factors.recall);
    scale(outputs, factors.readout);
#pragma unroll
    for (int t = 0; t < delta_chunk; t += 16) {
      const MatrixA values = stage.values.template square<true>(t, column_ - first_column_);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& miss = misses[t / 8 + i / 4][i % 4];
        miss = to_float(bf16{static_cast<u16>(values[i / 4 + i / 2 % 2 * 2] >> i % 2 * 16)}) - miss;
      }
    }

    PerToken errors{};
    multiply_triangle(errors, misses, stage, DeltaChunk::solve_high);
    multiply_triangle(outputs, errors, stage, DeltaChunk::mix_high);
    store(outputs, chunk * delta_chunk);

    scale(errors, factors.write);
    const float decay = factors.decay[delta_chunk - 1];
#pragma unroll
    for (int i = 0; i < 4 * state_.size; ++i) state_[i / 4][i % 4] *= decay;
#pragma unroll
    for (int t = 0; t < delta_chunk; t += 16) {
      const SplitOperand written{&errors[t / 8]};
#pragma unroll
      for (int d = 0; d < Config::key_dim; d += 16)
        written.multiply(&state_[d / 8], stage.keys.by_columns(t, d));
    }
  }

  void store(const PerToken& outputs, int first_token) const {
#pragma unroll
    for (int i = 0; i < 2 * outputs.size; ++i) {
      const u32 pair =
          transpose_block(pack_pair<bf16>(outputs[i / 2][i % 2 * 2], outputs[i / 2][i % 2 * 2 + 1]));
      const int token = first_token + i / 2 * 8 + quad();
      if (token < p_.tokens)
        reinterpret_cast<u32*>(p_.output.row<bf16>(token, head_) + column_ + i % 2 * 8)[quad_lane()] = pair;
    }
  }

  const DeltaRuleParams& p_;
  int head_ = blockIdx.x / strips;
  int first_column_ = blockIdx.x % strips * block_columns;
  int column_ = first_column_ + warp_index() * 16;
  Array<MatrixC, Config::key_dim / 8> state_;
};

}  // namespace kjit::device
