// Blocks meet at no barrier. Each 32 bits that one sends go in one word with the number of their phase, and a
// reader asks again until it sees that number. That takes one trip through L2, and no fence.
#pragma once

#include "block.cuh"

namespace kjit::device::megakernel {

/// Some seconds of asking.
KJIT_CONSTANT int max_polls = 1 << 22;

inline void send(Packet* to, u32 phase, u32 bits) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(to), "l"(packet(phase, bits)) : "memory");
}

inline void send(Packet* to, u32 phase, uint2 bits) {
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(packet(phase, bits.x)),
               "l"(packet(phase, bits.y))
               : "memory");
}

/// For what another block, or the host, may use at the same time.
template <class T>
volatile T& live(T& place) {
  return place;
}

/// Once one block has given up, all hurry to the step's end on whatever they read, and stop there.
inline bool gives_up(const Params& p, int polls) {
  if (polls % 256 != 0 || (polls < max_polls && live(*p.gave_up) == 0)) return false;
  live(*p.gave_up) = 1;
  return true;
}

/// Waits for the two packets at each `place(i)`, from `sender(i)`, which is a phase. A null place gives
/// zeros.
template <int Count, class Sender, class Place>
Array<uint2, Count> receive_each(const Params& p, const Sender& sender, const Place& place) {
  Array<ulonglong2, Count> got;
#pragma unroll
  for (int i = 0; i < Count; ++i)
    got[i] = {packet(place(i) != nullptr ? ~sender(i) : sender(i), 0), packet(sender(i), 0)};
  const auto stale = [&](int i) {
    return phase_of(got[i].x) != sender(i) || phase_of(got[i].y) != sender(i);
  };
#pragma unroll 1
  for (int polls = 1;; ++polls) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (stale(i))
        asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                     : "=l"(got[i].x), "=l"(got[i].y)
                     : "l"(place(i))
                     : "memory");
    }
    bool waiting = false;
#pragma unroll
    for (int i = 0; i < Count; ++i) waiting |= stale(i);
    if (!waiting || gives_up(p, polls)) break;
  }
  Array<uint2, Count> bits;
#pragma unroll
  for (int i = 0; i < Count; ++i) bits[i] = {bits_of(got[i].x), bits_of(got[i].y)};
  return bits;
}

template <int Count, class Place>
Array<uint2, Count> receive(const Params& p, u32 phase, const Place& place) {
  return receive_each<Count>(
      p, [phase](int /*i*/) { return phase; }, place);
}

/// In a channel of bf16: the packets of the four elements from `first` on, if they are `wanted`.
inline const Packet* four_at(const Packet* channel, int first, bool wanted = true) {
  return wanted ? channel + first / 2 : nullptr;
}

inline void send_pair(const Block& block, Packet* channel, int first, float2 pair) {
  send(channel + first / 2, block.phase, pack_pair<bf16>(pair.x, pair.y));
}

inline float2 widen(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }

inline Array<float, 4> widen(Four four) {
  return {widen(four.x).x, widen(four.x).y, widen(four.y).x, widen(four.y).y};
}

inline Four narrow(const Array<float, 4>& four) {
  return {pack_pair<bf16>(four[0], four[1]), pack_pair<bf16>(four[2], four[3])};
}

inline float sum_of_squares(Four four) {
  const Array<float, 4> x = widen(four);
  return x[0] * x[0] + x[1] * x[1] + (x[2] * x[2] + x[3] * x[3]);
}

/// The two elements from `first` on of a bf16 vector.
inline u32 pair_at(const void* vector, i64 first) { return static_cast<const u32*>(vector)[first / 2]; }

}  // namespace kjit::device::megakernel
