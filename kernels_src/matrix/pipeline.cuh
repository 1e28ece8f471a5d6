// A block that works through tiles of a product: `Groups` groups multiply and store, and the rest load.
#pragma once

#include "../common/cluster.cuh"
#include "../common/dependent_launch.cuh"
#include "roles.cuh"
#include "sums.cuh"

namespace kjit::device {

/// Some columns of a group's sums, in shared memory, where any of its threads may read them.
struct Pass {
  const float* column(int index) const { return values + index * pass_stride; }

  const float* values;
  int first;  // the tile's column that is the pass's first
  Range own;  // the tile's columns that are this block's to store
};

/// With more `Loaders` than the usual, each makes copies of its own, and on Hopper TMA's follow
/// one more arrival.
template <int Groups, int Loaders = loading_threads, class AnyRing = Ring>
class Pipeline {
 public:
  KJIT_CONSTANT int threads = Roles<Groups, Loaders>::threads;

  template <class... Matrices>
  explicit Pipeline(const Schedule& schedule, const Matrices&... operands)
      : schedule_{schedule},
        group_{warp_index() / 4},
        rank_{hopper ? rank_in_cluster() : 0},
        steps_{schedule.steps_of(rank_)},
        ring_{schedule, base_address() + 16, base_address() + Schedule::ring_offset(Groups), rank_} {
    if (warp_index() == 4 * Groups && elected()) (prefetch_tensor_map(operands.tensor_map), ...);
    ring_.initialize(AnyRing::takes_turns ? 4 : 4 * Groups, Loaders + (Loaders > loading_threads ? 1 : 0));
    if constexpr (hopper) {
      publish_barriers();
      if (schedule.cluster() > 1) mailbox().open(schedule.inbox_bytes(own_fragments().size()));
    }
    __syncthreads();
    if constexpr (hopper) {
      if (schedule.paired) Mailbox::wait_until_all_open();
    }
  }

  /// Gives each thread its role.
  template <class Load, class Multiply>
  void run(const Load& load, const Multiply& multiply) {
    const auto load_and_finish = [&] {
      load();
      ring_.finish_filling();
    };
    Roles<Groups, Loaders>::assign(group_, load_and_finish, multiply);
  }

  AnyRing& ring() { return ring_; }
  int group() const { return group_; }
  int rank() const { return rank_; }
  Range steps() const { return steps_; }
  Range own_columns() const {
    return {own_fragments().begin * fragment_columns, own_fragments().end * fragment_columns};
  }

  /// Calls `visit(job)` for each of this block's jobs.
  template <class Visit>
  void for_each_job(const Visit& visit) const {
#pragma unroll 1
    for (int job = first_job(); job < schedule_.jobs(); job += clusters()) visit(job);
  }

  static int first_job() { return hopper ? cluster_index() : blockIdx.x; }
  static int clusters() { return hopper ? cluster_count() : gridDim.x; }
  bool is_last(int job) const { return job + clusters() >= schedule_.jobs(); }

  /// Calls `store(Pass)` in each thread of the group, for the tile's columns that are this block's to store.
  /// If `Rolled`, there is one copy of its code for all passes.
  template <bool Rolled = false, class TileSums, class Store>
  void drain(TileSums& sums, const Store& store) {
    drain<Rolled>(sums, own_fragments(), store);
  }

  /// The same for a tile that is narrower than the schedule's.
  template <bool Rolled = false, class TileSums, class Store>
  void drain(TileSums& sums, Range own, const Store& store) {
    const bool split = hopper && !AnyRing::takes_turns && schedule_.splits > 1;
    if constexpr (hopper) {
      if (split) exchange(sums);
    }
    float* values = pass_memory();
    const auto is_another = [&](int first) { return split && first + pass_fragments <= own.begin; };
    const auto hand_over = [&](int first) {
      synchronize_group();
      store(
          Pass{values, first * fragment_columns, {own.begin * fragment_columns, own.end * fragment_columns}});
    };
    if constexpr (Rolled) {
      if (split) add_received<TileSums::count>(sums, 0, own);
#pragma unroll 1
      for (int first = 0; first < own.end; first += pass_fragments) {
        if (is_another(first)) continue;
        synchronize_group();
#pragma unroll
        for (int fixed = 0; fixed < sums.count; fixed += pass_fragments) {
          if (fixed == first) write_pass(sums, fixed, values);
        }
        hand_over(first);
      }
    } else {
#pragma unroll
      for (int first = 0; first < sums.count; first += pass_fragments) {
        if (first >= own.end) break;
        if (is_another(first)) continue;
        if (split) add_received<pass_fragments>(sums, first, own);
        synchronize_group();
        write_pass(sums, first, values);
        hand_over(first);
      }
    }
  }

  /// The same for 64 columns from the fragment `first` on, of sums whose rows are to be a pass's columns.
  template <class TileSums, class Store>
  void drain_transposed(const TileSums& sums, int first, const Store& store) const {
    float* values = pass_memory();
    float* own = values + (sums.row_of(0) % pass_columns + quad()) * pass_stride + 2 * quad_lane();
#pragma unroll
    for (int top = 0; top < group_rows; top += pass_columns) {
      synchronize_group();
      if (sums.row_of(0) / pass_columns == top / pass_columns) {
#pragma unroll
        for (int i = 0; i < 2 * group_rows / fragment_columns; ++i) {
          *reinterpret_cast<float2*>(own + i % 2 * 8 * pass_stride + i / 2 * fragment_columns) = {
              sums.bits(first + i / 2, i % 2 * 2), sums.bits(first + i / 2, i % 2 * 2 + 1)};
        }
      }
      synchronize_group();
      store(Pass{values, top, {0, group_rows}});
    }
  }

 private:
  KJIT_CONSTANT int pass_fragments = pass_columns / fragment_columns;
  KJIT_CONSTANT int fragment_size = Groups * group_threads;

  static u8* shared() {
    extern __shared__ __align__(1024) u8 pipeline_memory[];
    return pipeline_memory;
  }

  /// The shuffle makes the compiler keep it, rather than read a slow special register in every step.
  static u32 base_address() { return __shfl_sync(all_lanes, shared_address(shared()), 0); }

  float* pass_memory() const {
    return reinterpret_cast<float*>(shared() + barrier_bytes) + group_ * pass_columns * pass_stride;
  }

  static Mailbox& mailbox() { return *reinterpret_cast<Mailbox*>(shared()); }
  Range own_fragments() const { return schedule_.fragments_of(rank_); }

  void synchronize_group() const {
    if (Groups == 1 || group_ == 0) return sync_threads_at<1, group_threads>();
    if (Groups == 2 || group_ == 1) return sync_threads_at<2, group_threads>();
    sync_threads_at<3, group_threads>();
  }

  float4* inbox() const {
    return reinterpret_cast<float4*>(shared() + schedule_.inbox_offset()) + threadIdx.x;
  }

  /// Sends the other blocks their shares of the sums, and waits for this block's.
  template <class TileSums>
  void exchange(const TileSums& sums) {
    const int share = schedule_.share();
    Mailbox::wait_until_all_open();
#pragma unroll 1
    for (int other = 1; other < schedule_.splits; ++other) {
      const int owner = rank_ + other - (rank_ + other < schedule_.splits ? 0 : +schedule_.splits);
      const Range theirs = schedule_.fragments_of(owner);
      float4* place = inbox() + ((other - 1) * share - theirs.begin) * fragment_size;
#pragma unroll
      for (int f = 0; f < sums.count; ++f) {
        if (f % pass_fragments == 0 && f >= theirs.end) break;
        mailbox().send(owner, place + f * fragment_size,
                       {sums.bits(f, 0), sums.bits(f, 1), sums.bits(f, 2), sums.bits(f, 3)}, theirs.holds(f));
      }
    }
    mailbox().wait();
  }

  /// For `Count` fragments, in a fixed order.
  template <int Count, class TileSums>
  void add_received(TileSums& sums, int first, Range own) const {
#pragma unroll 1
    for (int sender = 0; sender < schedule_.splits - 1; ++sender) {
      const float4* place = inbox() + (sender * schedule_.share() - own.begin) * fragment_size;
#pragma unroll
      for (int f = first; f < first + Count; ++f)
        sums.add_bits(f, own.holds(f) ? place[f * fragment_size] : float4{});
    }
  }

  template <class TileSums>
  static void write_pass(const TileSums& sums, int first, float* values) {
    float* own = values + (sums.column_of(0) + 2 * quad_lane()) * pass_stride + sums.row_of(0) + quad();
#pragma unroll
    for (int i = 0; i < 4 * pass_fragments; ++i) {
      const int column = sums.column_of(i / 4) - sums.column_of(0) + i % 2;
      const int row = sums.row_of(i / 4) - sums.row_of(0) + i / 2 % 2 * 8;
      own[column * pass_stride + row] = sums.bits(first + i / 4, i % 4);
    }
  }

  const Schedule& schedule_;
  int group_;
  int rank_;
  Range steps_;
  AnyRing ring_;
};

}  // namespace kjit::device
