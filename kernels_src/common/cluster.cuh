// Messages between the blocks of a cluster, through their shared memory. Needs sm_90 or newer.
#pragma once

#include "barrier.cuh"

namespace kjit::device {

#define KJIT_SPECIAL_REGISTER(function, name)     \
  inline int function() {                         \
    int value;                                    \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                 \
  }
KJIT_SPECIAL_REGISTER(rank_in_cluster, "cluster_ctarank")
KJIT_SPECIAL_REGISTER(cluster_index, "clusterid.x")
KJIT_SPECIAL_REGISTER(cluster_count, "nclusterid.x")
#undef KJIT_SPECIAL_REGISTER

/// By every thread of the cluster, after `publish_barriers`.
inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// Counts the bytes that arrive for one block. It lives in shared memory, at the same place in every block.
class Mailbox {
 public:
  /// Every thread of the cluster calls this, and then `wait_until_all_open` before it sends.
  void open(int expected_bytes) {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1;"
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(this)),
          "r"(expected_bytes)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  static void wait_until_all_open() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

  /// Writes to the same `place` in the shared memory of block `rank`.
  void send(int rank, float4* place, float4 value, bool wanted = true) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %6, 0;"
        "@p st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1]; }" ::
            "r"(in_block(rank, place)),
        "r"(in_block(rank, this)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(int{wanted})
        : "memory");
  }

  void send(int rank, float2* place, float2 value) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];" ::"r"(
                     in_block(rank, place)),
                 "r"(in_block(rank, this)), "f"(value.x), "f"(value.y)
                 : "memory");
  }

  /// Returns once the expected bytes have arrived. A block must not end before that.
  void wait() {
    for (u32 arrived = 0; arrived == 0;) {
      asm volatile(
          "{ .reg .pred done;"
          "mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%1], 0;"
          "selp.u32 %0, 1, 0, done; }"
          : "=r"(arrived)
          : "r"(shared_address(this))
          : "memory");
    }
  }

 private:
  static u32 in_block(int rank, const void* shared) { return address_in_block(rank, shared_address(shared)); }

  u64 barrier_;
};

}  // namespace kjit::device
