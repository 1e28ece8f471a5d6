// Copies from global to shared memory that go on while the thread does.
#pragma once

#include "types.cuh"

namespace kjit::device {

inline u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }
inline const u8* shared_pointer(u32 address) {
  return static_cast<const u8*>(__cvta_shared_to_generic(address));
}

/// Copies 4, 8 or 16 bytes. Unless `present`, it writes zeros and reads nothing.
template <int Bytes>
void copy_async(u32 to, const void* from, bool present) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes),
                 "r"(present ? Bytes : 0)
                 : "memory");
  }
}

/// The same for 16 bytes that should leave L2 first. If `to` has a term that is the same in a whole warp and
/// is no constant, ptxas before 13.4 may make an illegal instruction of this. A shuffle hides such terms.
inline void copy_async_once(u32 to, const void* from, bool present) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(present ? 16 : 0), "l"(policy)
               : "memory");
}

/// A thread must not leave while its copies are under way.
inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Ends a group of copies, which may be empty.
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until all but the thread's latest `Pending` groups have arrived.
template <int Pending>
void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace kjit::device
