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

/// `Loaders` is one thread, a warp or a group.
template <int Groups, int Loaders = loading_threads>
struct Roles {
  /// Registers change hands by whole groups.
  KJIT_CONSTANT bool lends_registers = hopper && Groups > 1;
  KJIT_CONSTANT int threads =
      Groups * group_threads + (lends_registers ? group_threads : round_up(Loaders, warp_size));

  /// The loaders may keep `More` registers than usual.
  template <int More = 0, class Load, class Multiply>
  static void assign(int group, const Load& load, const Multiply& multiply) {
    constexpr int kept = (Loaders == 1 ? 40 : 56) + More;
    if (group == Groups) {
      be_loader<kept>(load);
    } else {
      if constexpr (lends_registers)
        take_registers<(512 / (Groups + 1) / 8 * 8 * (Groups + 1) - kept) / Groups / 8 * 8>();
      multiply();
    }
  }

  /// For two groups, of which the first needs all the registers that a thread can have.
  template <class Load, class Lead, class Follow>
  static void assign(int group, const Load& load, const Lead& lead, const Follow& follow) {
    constexpr int kept = Loaders == group_threads ? 56 : 40;
    if (group == Groups) {
      be_loader<kept>(load);
    } else if (group == 0) {
      if constexpr (lends_registers) take_registers<256>();
      lead();
    } else {
      if constexpr (lends_registers) take_registers<504 - 256 - kept>();
      follow();
    }
  }

 private:
  template <int Kept, class Load>
  static void be_loader(const Load& load) {
    if constexpr (lends_registers) keep_registers<Kept>();
    if (Loaders == group_threads || (warp_index() == 4 * Groups && (Loaders > 1 || elected()))) load();
  }
};

}  // namespace kjit::device
