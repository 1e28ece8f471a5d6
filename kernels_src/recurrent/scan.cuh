// Carries the state through prepared chunks. Its columns are independent, so a block keeps 16 of them in
// registers, and its warps share out their rows. All is transposed, which makes each product's result the
// next one's left-hand side.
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
  KJIT_CONSTANT int strips = Config::value_dim / delta_scan_columns;
  KJIT_CONSTANT int warp_rows = ceil_div(Config::key_dim / 16, Config::warps) * 16;

  /// The block's columns by the chunk's tokens.
  using PerToken = Array<MatrixC, recurrent_chunk / 8>;

  struct Stage {
    using Keys = SharedTile<recurrent_chunk, Config::key_dim>;
    using Values = SharedTile<recurrent_chunk, delta_scan_columns>;
    using Matrices = SharedTile<DeltaChunk::matrices * recurrent_chunk, recurrent_chunk>;
    using Factors = SharedTile<1, sizeof(DeltaChunk::Factors) / 2>;
    KJIT_CONSTANT int bytes = 2 * Keys::bytes + Values::bytes + Matrices::bytes + Factors::bytes;

    explicit Stage(int chunk) : keys{dynamic_shared_address() + chunk % Config::stages * bytes} {}

    Keys keys;
    Keys queries{keys.address + Keys::bytes};
    Values values{queries.address + Keys::bytes};
    Matrices matrices{values.address + Values::bytes};
    Factors factors{matrices.address + Matrices::bytes};
  };

  /// Each warp's part of Sᵀk or of Sᵀq.
  struct Shares {
    void give(const PerToken& own) {
#pragma unroll
      for (int f = 0; f < own.size; ++f)
        parts[warp_index()][f][lane_index()] = {own[f][0], own[f][1], own[f][2], own[f][3]};
    }

    MatrixC sum(int fragment, const float* factors) const {
      MatrixC total{};
#pragma unroll
      for (int warp = 0; warp < Config::warps; ++warp) {
        const float4 part = parts[warp][fragment][lane_index()];
        total = {total[0] + part.x, total[1] + part.y, total[2] + part.z, total[3] + part.w};
      }
      return scaled(total, fragment, factors);
    }

    float4 parts[Config::warps][PerToken::size][warp_size];
  };

  static_assert(Config::stages * Stage::bytes + 2 * sizeof(Shares) == Config::shared_bytes);

 public:
  ChunkScan(const DeltaRuleParams& p, Range tokens, int slot, int first_chunk)
      : p_{p}, tokens_{tokens}, slot_{slot}, first_chunk_{first_chunk} {}

  void run() {
#pragma unroll 1
    for (int chunk = 0; chunk < Config::stages - 1; ++chunk) load(chunk);
    for_each_state([](float& own, const float& stored) { own = stored; });
#pragma unroll 1
    for (int chunk = 0; chunk * recurrent_chunk < tokens_.size(); ++chunk) {
      wait_for_copies<Config::stages - 2>();
      __syncthreads();
      read_state(Stage{chunk});
      load(chunk + Config::stages - 1);
      __syncthreads();
      const PerToken errors = solve(Stage{chunk}, [](MatrixC& /*misses*/, int /*fragment*/) {});
      write_state(Stage{chunk}, errors);
      store_outputs(chunk, errors);
    }
    for_each_state([](const float& own, float& stored) { stored = own; });
  }

 private:
  enum Product : int { by_keys, by_queries };

  static Shares& shares(Product product) {
    const u8* first = shared_pointer(dynamic_shared_address() + Config::stages * Stage::bytes);
    return reinterpret_cast<Shares*>(const_cast<u8*>(first))[product];
  }

  static const DeltaChunk::Factors& factors_of(const Stage& stage) {
    return *reinterpret_cast<const DeltaChunk::Factors*>(shared_pointer(stage.factors.address));
  }

  static MatrixC scaled(const MatrixC& sums, int fragment, const float* factors) {
    const float2 pair = reinterpret_cast<const float2*>(factors)[4 * fragment + quad_lane()];
    return {sums[0] * pair.x, sums[1] * pair.y, sums[2] * pair.x, sums[3] * pair.y};
  }

  /// Calls `visit(two fragments of the state, their first row)` for each 16 of the warp's rows.
  template <class Visit>
  void for_each_square(const Visit& visit) {
    constexpr bool even = Config::warps * warp_rows == Config::key_dim;
#pragma unroll
    for (int row = 0; row < warp_rows; row += 16) {
      if (even || first_row_ + row < Config::key_dim) visit(&state_[row / 8], first_row_ + row);
    }
  }

  template <class Visit>
  void for_each_state(const Visit& visit) {
    for_each_square([&](MatrixC* state, int first) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float* row = p_.batch.state_row<float>(slot_, head_, first + i / 4 * 8 + 2 * quad_lane() + i % 2);
        visit(state[i / 4][i % 4], row[column_ + i / 2 % 2 * 8 + quad()]);
      }
    });
  }

  void load(int chunk) const {
    const Stage stage{chunk};
    const int first = tokens_.begin + chunk * recurrent_chunk;
    if (const int left = tokens_.end - first; left > 0) {
      const int key_head = key_head_of<Config>(head_);
      const DeltaChunk& prepared = p_.chunks[i64{first_chunk_ + chunk} * Config::value_heads + head_];
      stage.keys.template load<threads>(p_.key.row<const bf16>(first, key_head), p_.key.outer_stride, left);
      stage.queries.template load<threads>(p_.query.row<const bf16>(first, key_head), p_.query.outer_stride,
                                           left);
      stage.values.template load<threads>(p_.value.row<const bf16>(first, head_) + column_,
                                          p_.value.outer_stride, left);
      stage.matrices.template load<threads>(prepared.matrix[0][0], recurrent_chunk);
      stage.factors.template load<threads>(reinterpret_cast<const u16*>(&prepared.factors), 0);
    }
    commit_copies();
  }

  void read_state(const Stage& stage) {
    PerToken recalled{};
    PerToken read{};
    for_each_square([&](const MatrixC* square, int row) {
      const SplitOperand state{square};
#pragma unroll
      for (int t = 0; t < recurrent_chunk; t += 16) {
        state.multiply(&recalled[t / 8], stage.keys.by_rows(t, row));
        state.multiply(&read[t / 8], stage.queries.by_rows(t, row));
      }
    });
    shares(by_keys).give(recalled);
    shares(by_queries).give(read);
  }

  /// Adds to the sums of the 16 tokens from `token` on: a times the transpose of a lower triangular matrix.
  static void multiply_triangle(MatrixC* sums, int token, const PerToken& a, const Stage& stage,
                                int high_matrix) {
    const int row = high_matrix * recurrent_chunk + token;
#pragma unroll
    for (int j = 0; j <= token; j += 16) {
      const SplitOperand part{&a[j / 8]};
      multiply_add<bf16>(sums, part.high, stage.matrices.by_rows(row + recurrent_chunk, j));
      part.multiply(sums, stage.matrices.by_rows(row, j));
    }
  }

  /// Every warp needs all of the errors, and working them out is quicker than passing them on.
  template <class Adjust>
  static PerToken solve(const Stage& stage, const Adjust& adjust) {
    PerToken misses;
    PerToken errors{};
#pragma unroll
    for (int t = 0; t < recurrent_chunk; t += 16) {
      const MatrixA values = stage.values.template square<true>(t, 0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const MatrixC recalled = shares(by_keys).sum(t / 8 + half, factors_of(stage).recall);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const bf16 value{static_cast<u16>(values[half + i / 2 * 2] >> i % 2 * 16)};
          misses[t / 8 + half][i] = to_float(value) - recalled[i];
        }
        adjust(misses[t / 8 + half], t / 8 + half);
      }
      multiply_triangle(&errors[t / 8], t, misses, stage, DeltaChunk::solve_high);
    }
    return errors;
  }

  void write_state(const Stage& stage, PerToken errors) {
    const float decay = factors_of(stage).decay[recurrent_chunk - 1];
#pragma unroll
    for (int f = 0; f < errors.size; ++f) errors[f] = scaled(errors[f], f, factors_of(stage).write);
#pragma unroll
    for (int i = 0; i < 4 * state_.size; ++i) state_[i / 4][i % 4] *= decay;
#pragma unroll
    for (int t = 0; t < recurrent_chunk; t += 16) {
      const SplitOperand written{&errors[t / 8]};
      for_each_square(
          [&](MatrixC* state, int row) { written.multiply(state, stage.keys.by_columns(t, row)); });
    }
  }

  /// A zero of a triangle does not stop a later token's NaN. So this solves again with zeros for all that is
  /// not finite, and gives the first token that had any.
  static int solve_up_to_flaw(const Stage& stage, PerToken& errors) {
    int first = recurrent_chunk;
    const auto clear = [&](MatrixC& values, int fragment) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (isfinite(values[i])) continue;
        values[i] = 0;
        first = min(first, 8 * fragment + 2 * quad_lane() + i % 2);
      }
    };
    errors = solve(stage, clear);
#pragma unroll
    for (int f = 0; f < errors.size; ++f) clear(errors[f], f);
    return __reduce_min_sync(all_lanes, first);
  }

  /// A warp takes 16 tokens. The first warps have more to load, so they are the last to be asked.
  void store_outputs(int chunk, PerToken errors) const {
    const Stage stage{chunk};
    const MatrixC& last = errors[errors.size - 1];  // which every flaw reaches
    int flawed = recurrent_chunk;
    if (__builtin_expect(__any_sync(all_lanes, !isfinite(last[1] + last[3])), 0))
      flawed = solve_up_to_flaw(stage, errors);
#pragma unroll
    for (int t = 0; t < recurrent_chunk; t += 16) {
      if (warp_ != Config::warps - 1 - t / 16 % Config::warps) continue;
      const float* readout = factors_of(stage).readout;
      MatrixC outputs[] = {shares(by_queries).sum(t / 8, readout),
                           shares(by_queries).sum(t / 8 + 1, readout)};
      multiply_triangle(outputs, t, errors, stage, DeltaChunk::mix_high);
      const MatrixA pairs = as_operand<bf16>(outputs);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = tokens_.begin + chunk * recurrent_chunk + t + half * 8 + quad();
        u32* row = reinterpret_cast<u32*>(p_.output.row<bf16>(token, head_) + column_) + quad_lane();
        const u32 left = transpose_block(pairs[2 * half]);
        const u32 right = transpose_block(pairs[2 * half + 1]);
        if (token >= tokens_.end) continue;
        constexpr u32 nans = 0x7fff7fff;
        const bool sound = t + half * 8 + quad() < flawed;
        row[0] = sound ? left : nans;
        row[4] = sound ? right : nans;
      }
    }
  }

  const DeltaRuleParams& p_;
  Range tokens_;
  int slot_;
  int first_chunk_;
  int head_ = blockIdx.x / strips;
  int column_ = blockIdx.x % strips * delta_scan_columns;
  int warp_ = warp_index();
  int first_row_ = warp_ * warp_rows;
  Array<MatrixC, warp_rows / 8> state_{};
};

}  // namespace kjit::device
