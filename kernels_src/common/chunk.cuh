// The 16 bytes that one thread moves with one instruction.
#pragma once

#include "types.cuh"

namespace kjit::device {

template <class T>
struct alignas(16) Chunk {
  KJIT_CONSTANT int size = 16 / sizeof(T);
  using Floats = Array<float, size>;

  static Chunk round(const Floats& values) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (size == 4) {
        chunk.words[i] = __float_as_uint(values[i]);
      } else {
        chunk.words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return chunk;
  }

  static Chunk filled(float value) {
    const u32 word = round({value, value}).words[0];
    return {word, word, word, word};
  }

  T element(int index) const {
    if constexpr (size == 4) {
      return __uint_as_float(words[index]);
    } else {
      return {static_cast<u16>(words[index / 2] >> (index % 2 * 16))};
    }
  }

  float operator[](int index) const {
    if constexpr (same_type<T, bf16>) {
      return __uint_as_float(index % 2 == 0 ? words[index / 2] << 16 : words[index / 2] & 0xffff0000);
    } else {
      return to_float(element(index));
    }
  }

  /// Sets an element that is still zero.
  void insert(int index, T value) {
    if constexpr (size == 4) {
      words[index] = __float_as_uint(value);
    } else {
      words[index / 2] |= u32{value.bits} << (index % 2 * 16);
    }
  }

  u32 words[4];
};

// The element-wise paths are rare, and inlining them doubles a kernel's compile time.
template <class T>
__noinline__ Chunk<T> load_elements(const T* first, int count) {
  Chunk<T> chunk{};
#pragma unroll
  for (int i = 0; i < Chunk<T>::size; ++i) {
    if (i < count) chunk.insert(i, first[i]);
  }
  return chunk;
}

template <class T>
__noinline__ void store_elements(T* first, int count, Chunk<T> chunk) {
#pragma unroll
  for (int i = 0; i < Chunk<T>::size; ++i) {
    if (i < count) first[i] = chunk.element(i);
  }
}

/// As assembly, because the compiler splits a plain assignment into four stores.
template <class T>
void store_whole(T* first, const Chunk<T>& chunk) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(first), "r"(chunk.words[0]),
               "r"(chunk.words[1]), "r"(chunk.words[2]), "r"(chunk.words[3])
               : "memory");
}

/// One thread's share of a row that `Threads` threads hold in registers: every `Threads`th chunk, with zeros
/// past the row's end. `aligned` says that the row starts on 16 bytes.
template <class T, int Width, int Threads>
struct RowSlice {
  KJIT_CONSTANT int size = Chunk<T>::size;
  KJIT_CONSTANT int count = ceil_div(Width, size* Threads);

  static Chunk<T> load_chunk(const T* row, int thread, int index, bool aligned) {
    const int first = (thread + index * Threads) * size;
    if (whole(first) && aligned) return *reinterpret_cast<const Chunk<T>*>(row + first);
    return Width % size == 0 && aligned ? Chunk<T>{} : load_elements(row + first, Width - first);
  }

  static void store_chunk(T* row, int thread, int index, bool aligned, const Chunk<T>& chunk) {
    const int first = (thread + index * Threads) * size;
    if (whole(first) && aligned) return store_whole(row + first, chunk);
    if (Width % size != 0 || !aligned) store_elements(row + first, Width - first, chunk);
  }

  static RowSlice load(const T* row, int thread, bool aligned) {
    RowSlice slice;
#pragma unroll
    for (int c = 0; c < count; ++c) slice.chunks[c] = load_chunk(row, thread, c, aligned);
    return slice;
  }

  void store(T* row, int thread, bool aligned) const {
#pragma unroll
    for (int c = 0; c < count; ++c) store_chunk(row, thread, c, aligned, chunks[c]);
  }

  static bool whole(int first) { return Width == count * Threads * size || first + size <= Width; }

  Chunk<T> chunks[count];
};

}  // namespace kjit::device
