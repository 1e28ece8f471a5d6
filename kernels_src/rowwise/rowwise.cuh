// The body runs over a row once for each reduction, and then for the results. The compiler drops what a pass
// does not need, and keeps what an earlier one computed.

#include "../common/chunk.cuh"
#include "../common/dependent_launch.cuh"
#include "../common/reduce.cuh"
#include "rowwise_params.h"

namespace kjit::device {

template <class... Each, class Visit>
void for_each_type(Types<Each...> /*types*/, const Visit& visit) {
  [[maybe_unused]] int place = 0;
  (visit(Each{}, place++), ...);
}

class Rowwise {
  KJIT_CONSTANT int threads = Config::threads_per_row;
  KJIT_CONSTANT int size = piece_size(Config::width);
  KJIT_CONSTANT int pieces = Config::width / size;
  KJIT_CONSTANT int turns = ceil_div(pieces, threads);

  /// If not, each pass reads the row again.
  KJIT_CONSTANT bool holds_row =
      turns * size * Config::operands <= (threads == 1024 ? 48 : 128) && turns * size <= 32;

  using Piece = Array<float, size>;
  using Operands = Array<Piece, larger(Config::operands, 1)>;
  using Known = Array<float, larger(Config::reductions + Config::operands, 1)>;  // totals, and then operands

 public:
  explicit Rowwise(const RowwiseParams& p) : p_{p} {}

  void run() {
#pragma unroll
    for (int turn = 0; holds_row && turn < turns; ++turn) held_[turn] = load(turn);
    reduce_from<0>();
    if (own_row_ != row_) return;
    for_each_piece([&](const Operands& operands, int first) {
      for_each_type(Config::Results{}, [&]<class T>(T /*type*/, int place) {
        store<T>(p_.results[place], place, first, evaluate(Config::reductions + place, operands, first));
      });
    });
  }

 private:
  int piece_at(int turn) const { return turn * threads + threadIdx.x % threads; }

  Operands load(int turn) const {
    const int first = (pieces % threads == 0 ? piece_at(turn) : min(piece_at(turn), pieces - 1)) * size;
    Operands operands{};
    for_each_type(Config::Operands{}, [&]<class T>(T /*type*/, int place) {
      const T* elements = p_.operands[place].row<const T>(row_, 0) + first;
      if constexpr (size == 1) operands[place][0] = to_float(*elements);
#pragma unroll
      for (int i = 0; size > 1 && i < size; i += Chunk<T>::size) {
        const Chunk<T> chunk = *reinterpret_cast<const Chunk<T>*>(elements + i);
#pragma unroll
        for (int j = 0; j < chunk.size; ++j) operands[place][(i + j) % size] = chunk[j];
      }
    });
    return operands;
  }

  template <class T>
  void store(const OutputRows& result, int place, int first, const Piece& values) const {
    T* row = result.row<T>(row_, 0);
    if (place > 0 && result.inner_stride == 0) {
      if (first == 0) *row = from_float<T>(values[0]);
    } else if constexpr (size == 1) {
      row[first] = from_float<T>(values[0]);
    } else {
#pragma unroll
      for (int i = 0; i < size; i += Chunk<T>::size)
        store_whole(row + first + i,
                    Chunk<T>::round(reinterpret_cast<const typename Chunk<T>::Floats&>(values[i])));
    }
  }

  /// Calls `visit(its operands, its first column)` for each of the thread's.
  template <class Visit>
  __forceinline__ void for_each_piece(const Visit& visit) const {
#pragma unroll(holds_row ? turns : 2)
    for (int turn = 0; turn < turns; ++turn) {
      if (pieces % threads != 0 && piece_at(turn) >= pieces) break;
      visit(holds_row ? held_[turn] : load(turn), piece_at(turn) * size);
    }
  }

  /// A reduction's terms, or past those a result.
  __forceinline__ Piece evaluate(int wanted, const Operands& operands, int first) const {
    Piece values;
#pragma unroll
    for (int i = 0; i < size; ++i) {
      Known known = known_;
#pragma unroll
      for (int place = 0; place < Config::operands; ++place)
        known[Config::reductions + place] = operands[place][i];
      values[i] = Config::Body::apply(tensors_, wanted, row_, first + i, known);
    }
    return values;
  }

  template <int Number>
  __forceinline__ void reduce_from() {
    if constexpr (Number < Config::reductions) {
      constexpr Reduction kind{Config::reduction_kinds >> 2 * Number & 3};
      const auto combine = [](float a, float b) {
        return kind == Reduction::max ? fmaxf(a, b) : kind == Reduction::min ? fminf(a, b) : a + b;
      };
      const float neutral = kind == Reduction::max || kind == Reduction::min ? __int_as_float(0x7fffffff) : 0;
      float total = neutral;
      for_each_piece([&](const Operands& operands, int first) {
        const Piece terms = evaluate(Number, operands, first);
        float own = terms[0];
#pragma unroll
        for (int i = 1; i < size; ++i) own = combine(own, terms[i]);
        total = combine(total, own);
      });
      total = across_lanes<1, smaller(threads, warp_size)>(total, combine);
      if constexpr (threads > warp_size) {
        constexpr int warps = ceil_div(threads, warp_size);
        __shared__ float of_warps[Config::threads / warp_size];
        if (lane_index() == 0) of_warps[threadIdx.x / warp_size] = total;
        __syncthreads();
        total =
            across_lanes<1, warps>(of_warps[threadIdx.x / threads * warps + lane_index() % warps], combine);
      }
      known_[Number] = kind == Reduction::mean ? total * (1.0F / Config::width) : total;
      reduce_from<Number + 1>();
    }
  }

  const RowwiseParams& p_;
  SnippetTensors tensors_{Config::Body{}, p_.tables};
  i64 own_row_ = i64{blockIdx.x} * (Config::threads / threads) + threadIdx.x / threads;
  i64 row_ = min(own_row_, p_.rows - 1);  // threads past the last row take part in the reductions
  Operands held_[holds_row ? turns : 1];
  Known known_{};
};

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(Config::threads)
    rowwise(const __grid_constant__ kjit::device::RowwiseParams params) {
  kjit::device::allow_next_kernel();
  kjit::device::wait_for_previous_kernel();
  kjit::device::Rowwise{params}.run();
}
