// Lets a kernel's launch overlap the end of the one before it. There is no overlap before sm_90.
#pragma once

namespace kjit::device {

/// Returns when the stream's earlier work has ended and its writes can be seen.
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The one way to touch a tensor before that. Small weights would otherwise add a trip to memory to every
/// step.
inline void prefetch_into_l2(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }

/// The next kernel, if its launch is dependent, may start once every block has called this.
inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace kjit::device
