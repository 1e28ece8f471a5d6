// Barriers in shared memory that count arrivals, and on sm_90 the bytes of copies too.
#pragma once

#include "async_copy.cuh"

namespace kjit::device {

/// The address that the same place has in the shared memory of another block of the cluster.
inline u32 address_in_block(int rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// Some of a block's warps meet. `Name` is a constant, or the block would reserve all sixteen.
template <int Name, int Threads>
void sync_threads_at() {
  asm volatile("bar.sync %0, %1;" ::"n"(Name), "n"(Threads) : "memory");
}

/// Counts among those that meet, but does not wait for them.
template <int Name, int Threads>
void arrive_at() {
  asm volatile("bar.arrive %0, %1;" ::"n"(Name), "n"(Threads) : "memory");
}

/// Between initialising barriers and their use by TMA or by other blocks.
inline void publish_barriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 900
#define KJIT_POLL "mbarrier.try_wait.parity.shared.b64"
#else
#define KJIT_POLL "mbarrier.test_wait.parity.shared.b64"
#endif

/// Refers to 8 bytes of shared memory. A phase ends when all that it expects has arrived.
struct Barrier {
  void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
  }

  void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(rank, address))
                 : "memory");
  }

  void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// Writes to a `place` in the shared memory of block `rank`, whose barrier counts its 4 bytes.
  void send_to_block(int rank, u32 place, u32 value) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                     address_in_block(rank, place)),
                 "r"(value), "r"(address_in_block(rank, address))
                 : "memory");
  }

  /// Arrives once the thread's calls of `copy_async` so far have landed.
  void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  /// Whether `wait` would return at once.
  bool has_ended(u32 parity) const {
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address), "r"(parity)
                 : "memory");
    return ended != 0;
  }

  /// Waits for the end of the phase whose number has this parity. The first is 0, so 1 passes a new barrier.
  void wait(u32 parity) const {
    asm volatile("{ .reg .pred done; again: " KJIT_POLL " done, [%0], %1; @!done bra again; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
  }

  u32 address;
};

/// Ends the kernel with an error if a wait takes about half a minute.
struct BoundedBarrier : Barrier {
  void wait(u32 parity) const {
    asm volatile("{ .reg .pred p; .reg .u64 limit, now;" KJIT_POLL
                 " p, [%0], %1; @p bra done;"
                 "  mov.u64 now, %%clock64; add.u64 limit, now, 1 << 36;"
                 "again:" KJIT_POLL
                 " p, [%0], %1; @p bra done;"
                 "  mov.u64 now, %%clock64; setp.lt.u64 p, now, limit; @p bra again;"
                 "  trap;"
                 "done: }" ::"r"(address),
                 "r"(parity)
                 : "memory");
  }
};

#undef KJIT_POLL

}  // namespace kjit::device
