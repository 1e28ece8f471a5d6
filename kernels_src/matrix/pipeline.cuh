// A block that works through tiles of a product: `Groups` groups multiply and store, and the rest load.
#pragma once

#include "../common/cluster.cuh"
#include "../common/dependent_launch.cuh"
#include "sums.cuh"

namespace kjit::device {

/// Some columns of a group's sums, in shared memory, where any of its threads may read them.
struct Pass {
  const float* column(int index) const { return values + index % pass_columns * pass_stride; }

  const float* values;
  Range columns;  // of the tile
};

template <int Groups>
class Pipeline {
 public:
  /// Hopper needs one thread to load, but registers change hands by whole groups.
  KJIT_CONSTANT bool lends_registers = hopper && Groups > 1;
  KJIT_CONSTANT int threads =
      Groups * group_threads + (hopper && !lends_registers ? warp_size : group_threads);

  explicit Pipeline(const Schedule& schedule)
      : schedule_{schedule},
        group_{warp_index() / 4},
        rank_{hopper ? static_cast<int>(blockIdx.x) % schedule.cluster() : 0},
        steps_{schedule.steps_of(rank_)},
        ring_{schedule, shared_address(shared()) + 16,
              shared_address(shared()) + Schedule::ring_offset(Groups), rank_} {
    ring_.initialize(4 * Groups);
    if constexpr (hopper) {
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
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
    if (group_ == Groups) {
      if constexpr (lends_registers) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (threadIdx.x < Groups * group_threads + loading_threads) {
        load();
        ring_.finish_filling();
      }
    } else {
      if constexpr (lends_registers) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      multiply();
    }
  }

  Ring& ring() { return ring_; }
  int group() const { return group_; }
  int rank() const { return rank_; }
  Range steps() const { return steps_; }

  /// Calls `visit(job)` for each of this block's jobs.
  template <class Visit>
  void for_each_job(const Visit& visit) const {
    const int clusters = gridDim.x / schedule_.cluster();
#pragma unroll 1
    for (int job = first_job(); job < schedule_.jobs(); job += clusters) visit(job);
  }

  int first_job() const { return blockIdx.x / schedule_.cluster(); }
  bool is_last(int job) const { return job + gridDim.x / schedule_.cluster() >= schedule_.jobs(); }

  /// Calls `store(Pass)` in each thread of the group, for the tile's columns that are this block's to store.
  template <int MaxWidth, class Store>
  void drain(Sums<MaxWidth>& sums, const Store& store) {
    if constexpr (hopper) {
      if (schedule_.splits > 1) sum_splits(sums);
    }
    float* values = reinterpret_cast<float*>(shared() + barrier_bytes) + group_ * pass_columns * pass_stride;
    const Range own = own_fragments();
    const int end = own.end * fragment_columns;
#pragma unroll 1
    for (int begin = own.begin * fragment_columns; begin < end;) {
      const int pass = begin / pass_columns;
      const int next = min((pass + 1) * pass_columns, end);
      synchronize_group();
      write_pass(sums, pass, values);
      synchronize_group();
      store(Pass{values, {begin, next}});
      begin = next;
    }
  }

 private:
  static u8* shared() {
    extern __shared__ __align__(1024) u8 pipeline_memory[];
    return pipeline_memory;
  }

  static Mailbox& mailbox() { return *reinterpret_cast<Mailbox*>(shared()); }
  Range own_fragments() const { return schedule_.fragments_of(rank_); }

  /// The barriers are named by constants, or the block would reserve all sixteen.
  void synchronize_group() const {
    if (Groups == 1 || group_ == 0) {
      asm volatile("bar.sync 1, %0;" ::"n"(int{group_threads}) : "memory");
    } else {
      asm volatile("bar.sync 2, %0;" ::"n"(int{group_threads}) : "memory");
    }
  }

  /// Each block sends the others their shares of its sums, and adds up its own share in a fixed order.
  template <int MaxWidth>
  void sum_splits(Sums<MaxWidth>& sums) {
    constexpr int fragment_size = Groups * group_threads;
    const int share = schedule_.share();
    float4* inbox = reinterpret_cast<float4*>(shared() + schedule_.inbox_offset()) + threadIdx.x;
    Mailbox::wait_until_all_open();
    int owner = 0;
    int place = 0;
#pragma unroll
    for (int f = 0; f < sums.count; ++f) {
      const MatrixC& c = sums.fragments[f];
      if (owner != rank_ && f * fragment_columns < schedule_.width) {
        mailbox().send(owner, inbox + ((rank_ - (rank_ > owner)) * share + place) * fragment_size,
                       {c[0], c[1], c[2], c[3]});
      }
      if (++place == share) place = 0, ++owner;
    }
    mailbox().wait();
    const Range own = own_fragments();
#pragma unroll 1
    for (int sender = 0; sender < schedule_.splits - 1; ++sender) {
#pragma unroll
      for (int f = 0; f < sums.count; ++f) {
        if (f < own.begin || f >= own.end) continue;
        const float4 sent = inbox[(sender * share + f - own.begin) * fragment_size];
        MatrixC& c = sums.fragments[f];
        c = {c[0] + sent.x, c[1] + sent.y, c[2] + sent.z, c[3] + sent.w};
      }
    }
  }

  template <int MaxWidth>
  static void write_pass(const Sums<MaxWidth>& sums, int pass, float* values) {
    constexpr int per_pass = pass_columns / fragment_columns;
    // Registers cannot be indexed at run time, so every pass has its own code. The mask and the assembly
    // keep the compiler from folding them into one.
#pragma unroll
    for (int first = 0; first < sums.count; first += per_pass) {
      if ((1 << pass & 1 << first / per_pass) == 0) continue;
#pragma unroll
      for (int i = 0; i < 4 * per_pass; ++i) {
        const int column = sums.column_of(i / 4) + 2 * quad_lane() + i % 2;
        const int row = sums.row_of(i / 4) + quad() + i / 2 % 2 * 8;
        asm volatile("st.shared.f32 [%0], %1;" ::"r"(shared_address(values + column * pass_stride + row)),
                     "f"(sums.fragments[first + i / 4][i % 4])
                     : "memory");
      }
    }
  }

  const Schedule& schedule_;
  int group_;
  int rank_;
  Range steps_;
  Ring ring_;
};

}  // namespace kjit::device
