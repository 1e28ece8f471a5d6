// Four neighbouring elements, which one instruction moves.
#pragma once

#include "types.cuh"

namespace kjit::device {

template <class T>
struct alignas(4 * sizeof(T)) Four {
  static Four round(const Array<float, 4>& values) {
    Four four;
    if constexpr (same_type<T, float>) {
      four = {values[0], values[1], values[2], values[3]};
    } else {
      reinterpret_cast<uint2&>(four) = {pack_pair<T>(values[0], values[1]),
                                        pack_pair<T>(values[2], values[3])};
    }
    return four;
  }

  static Four at(const void* base, i64 index) {
    return *reinterpret_cast<const Four*>(static_cast<const T*>(base) + index);
  }

  /// In assembly, because the compiler would branch around each store.
  void store_if(bool wanted, T* place) const {
    const auto* words = reinterpret_cast<const u32*>(this);
    if constexpr (same_type<T, float>) {
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
              int{wanted}),
          "l"(place), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
          : "memory");
    } else {
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int{wanted}),
          "l"(place), "r"(words[0]), "r"(words[1])
          : "memory");
    }
  }

  float operator[](int index) const { return to_float(elements[index]); }

  T elements[4];
};

}  // namespace kjit::device
