// Loads panels into shared memory: by TMA on Hopper, and by a group's threads elsewhere.
//
// Either way a panel's rows are 128 bytes, chunk c of row r lies at c ^ (r % 8), and what is past the matrix
// reads as zero.
#pragma once

#include "../common/barrier.cuh"
#include "schedule.h"

#define KJIT_HOPPER (__CUDA_ARCH__ == 900)

namespace kjit::device {

KJIT_CONSTANT bool hopper = KJIT_HOPPER;
KJIT_CONSTANT int loading_threads = hopper ? 1 : group_threads;

constexpr u32 swizzled(int row, int chunk) { return row * panel_row_bytes + (chunk ^ row % 8) * 16; }

/// True in one thread of the warp. On Hopper the compiler knows that, and issues copies without a loop.
inline bool elected() {
#if KJIT_HOPPER
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen != 0;
#else
  return lane_index() == 0;
#endif
}

/// How L2 treats what is loaded. Data that is read in one go should leave it first.
struct Eviction {
  explicit Eviction([[maybe_unused]] bool read_once) {
#if KJIT_HOPPER
    if (read_once) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    }
#endif
  }

  u64 policy = 0;
};

/// One stage of a ring, while it is being filled.
struct Stage {
#if KJIT_HOPPER
  void load(int offset, const TensorMap& map, int row, int column) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
        "[%4];" ::"r"(address + offset),
        "l"(&map), "r"(column), "r"(row), "r"(full.address)
        : "memory");
  }

  void load(int offset, const Matrix& matrix, int row, int column) const {
    load(offset, matrix.tensor_map, row, column);
  }

  void load(int offset, const Matrix& matrix, int row, int column, Eviction eviction) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
        "[%1, {%2, %3}], [%4], %5;" ::"r"(address + offset),
        "l"(&matrix.tensor_map), "r"(column), "r"(row), "r"(full.address), "l"(eviction.policy)
        : "memory");
  }

  /// From a tensor of four axes. The place is given innermost first.
  void load(int offset, const TensorMap& map, int4 place, Eviction eviction) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
        "[%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(address + offset),
        "l"(&map), "r"(place.x), "r"(place.y), "r"(place.z), "r"(place.w), "r"(full.address),
        "l"(eviction.policy)
        : "memory");
  }

  /// Into both blocks of a pair. Both make the call, and they take turns to do the work.
  void load_for_pair(int offset, const Matrix& matrix, int row, int column) const {
    if (!own_turn) return;
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(address + offset),
        "l"(&matrix.tensor_map), "r"(column), "r"(row), "r"(full.address), "h"(u16{0b11})
        : "memory");
  }

  /// Into both blocks of a pair, of which one makes the call.
  void load_into_pair(int offset, const TensorMap& map, int4 place, Eviction eviction) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(address + offset),
        "l"(&map), "r"(place.x), "r"(place.y), "r"(place.z), "r"(place.w), "r"(full.address), "h"(u16{0b11}),
        "l"(eviction.policy)
        : "memory");
  }

  /// As they are. All of the arguments are multiples of 16.
  void load_bytes(int offset, const u8* source, int bytes, Eviction eviction) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
        "[%3], %4;" ::"r"(address + offset),
        "l"(source), "r"(bytes), "r"(full.address), "l"(eviction.policy)
        : "memory");
  }

  /// Into both blocks of a pair, of which one makes the call.
  void load_bytes_into_pair(int offset, const u8* source, int bytes) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], "
        "%2, "
        "[%3], %4;" ::"r"(address + offset),
        "l"(source), "r"(bytes), "r"(full.address), "h"(u16{0b11})
        : "memory");
  }
#else
  void load(int offset, const Matrix& matrix, int row, int column) const {
    constexpr int chunks = panel_row_bytes / 16;
    const int chunk = threadIdx.x % chunks;
    const int own_column = column + chunk * 8;
    const auto* first = static_cast<const u16*>(matrix.data);
#pragma unroll 4
    for (int r = threadIdx.x % group_threads / chunks; r < matrix.panel_rows; r += group_threads / chunks) {
      const bool present = row + r < matrix.rows && own_column < matrix.columns;
      copy_async<16>(address + offset + swizzled(r, chunk),
                     present ? first + (row + r) * matrix.stride + own_column : first, present);
    }
  }

  void load(int offset, const Matrix& matrix, int row, int column, Eviction /*eviction*/) const {
    load(offset, matrix, row, column);
  }
  void load_for_pair(int offset, const Matrix& matrix, int row, int column) const {
    load(offset, matrix, row, column);
  }

  void load_bytes(int offset, const u8* source, int bytes, Eviction /*eviction*/) const {
    for (int i = threadIdx.x % group_threads * 16; i < bytes; i += group_threads * 16)
      copy_async<16>(address + offset + i, source + i, true);
  }
#endif

  u32 address;
  Barrier full;
  bool own_turn;
};

/// Gets a tensor ready for its first load.
inline void prefetch_tensor_map([[maybe_unused]] const TensorMap& map) {
#if KJIT_HOPPER
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
#endif
}

/// Before the first load by a map that lies in global memory.
inline void acquire_tensor_map([[maybe_unused]] const TensorMap& map) {
#if KJIT_HOPPER
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&map) : "memory");
#endif
}

/// Between threads' writes to shared memory and wgmma's reads of them.
inline void order_for_products() {
#if KJIT_HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// Brings a panel into L2. Writes pass through L2 too, so this is safe even while the panel is being written.
inline void prefetch_panel([[maybe_unused]] const Matrix& matrix, [[maybe_unused]] int row,
                           [[maybe_unused]] int column) {
#if KJIT_HOPPER
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&matrix.tensor_map),
               "r"(column), "r"(row));
#endif
}

inline void prefetch_bytes([[maybe_unused]] const u8* source, [[maybe_unused]] int bytes) {
#if KJIT_HOPPER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}

}  // namespace kjit::device
