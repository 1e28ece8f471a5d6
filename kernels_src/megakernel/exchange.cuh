// Blocks meet at no barrier. Each 32 bits that one sends go in one word with the number of their phase, and a
// reader asks again until it sees that number. That takes one trip through L2, and no fence.
#pragma once

#include "block.cuh"

namespace kjit::device::megakernel {

/// Some seconds of asking.
KJIT_CONSTANT int max_polls = 1 << 22;

/// Any 8 bytes, as two packets.
template <class T>
void send(Packet* to, u32 phase, const T& value) {
  const auto bits = __builtin_bit_cast(uint2, value);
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

/// Waits for what the phase `sender(i)` sends to each `place(i)`. A null place gives zeros.
template <class T, int Count, class Sender, class Place>
Array<T, Count> receive_each(const Params& p, const Sender& sender, const Place& place) {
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
  Array<T, Count> values;
#pragma unroll
  for (int i = 0; i < Count; ++i)
    values[i] = __builtin_bit_cast(T, uint2{bits_of(got[i].x), bits_of(got[i].y)});
  return values;
}

template <class T, int Count, class Place>
Array<T, Count> receive(const Params& p, u32 phase, const Place& place) {
  const auto sender = [phase](int /*i*/) { return phase; };
  return receive_each<T, Count>(p, sender, place);
}

/// In a channel of bf16: the packets of the four elements from `first` on, if they are `wanted`.
inline Packet* four_at(const Block& block, int channel, int first, bool wanted = true) {
  return wanted ? block.p.channels[channel] + first / 2 : nullptr;
}

inline void send_pair(const Block& block, int channel, int first, float2 pair) {
  const Packet sent = packet(block.phase, pack_pair<bf16>(pair.x, pair.y));
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(block.p.channels[channel] + first / 2), "l"(sent)
               : "memory");
}

}  // namespace kjit::device::megakernel
