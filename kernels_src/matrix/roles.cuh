// A block's division of labour: `Groups` groups of four warps multiply, and the rest load for them.
#pragma once

#include "stage.cuh"

namespace kjit::device {

// On Hopper, a whole group may give up all but so many registers a thread, and another may then take them.
template <int Count>
void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Groups>
struct Roles {
  /// Hopper needs one thread to load, but registers change hands by whole groups.
  KJIT_CONSTANT bool lends_registers = hopper && Groups > 1;
  KJIT_CONSTANT int threads =
      Groups * group_threads + (hopper && !lends_registers ? warp_size : group_threads);

  template <class Load, class Multiply>
  static void assign(int group, const Load& load, const Multiply& multiply) {
    if (group == Groups) {
      if constexpr (lends_registers) keep_registers<40>();
      if (!hopper || (warp_index() == 4 * Groups && elected())) load();
    } else {
      if constexpr (lends_registers) take_registers<232>();
      multiply();
    }
  }
};

}  // namespace kjit::device
