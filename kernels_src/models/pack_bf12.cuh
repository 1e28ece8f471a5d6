// Between a matrix in bf16 and its units of bf12. A warp takes each unit.

#include "../common/reduce.cuh"
#include "../matrix/bf12.cuh"

namespace kjit::device {

struct OwnUnit {
  /// The thread's pair among a step's four blocks, in words of the plain matrix.
  i64 pair_at(int step, int block) const {
    const i64 row = index / across * Bf12::rows + quad() + block % 2 * 8;
    return (row * across + index % across) * (Bf12::inputs / 2) + step * 8 + block / 2 * 4 + quad_lane();
  }

  u8* unit_in(u8* strips) const { return strip_in(strips) + index % across * Bf12::bytes; }
  u8* header_in(u8* strips) const {
    return strip_in(strips) + across * Bf12::bytes + index % across * Bf12::header_bytes;
  }
  u8* strip_in(u8* strips) const { return strips + index / across * Bf12::strip_bytes(across); }

  int across;  // units in a strip
  i64 index = (i64{blockIdx.x} * blockDim.x + threadIdx.x) / warp_size;
};

using Quartets = Array<u32, Bf12::quartets>;

/// The window ends at the largest weight.
inline u32 base_for(const Quartets& high) {
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < 4 * high.size; ++i) largest = max(largest, high[i / 4] >> i % 4 * 8 & 0x7f);
  return max(__reduce_max_sync(all_lanes, largest), 7U) - 7;
}

/// Those outside the window become anything in it.
inline u32 nibbles_of(u32 upper, u32 lower, u32 base) {
  const auto own = [base](u32 high) {
    return ((high | 0x80808080) - base * 0x01010101 & 0x07070707) | (high & 0x80808080);
  };
  return own(upper) | own(lower) >> 4 | own(lower) << 28;
}

inline void store_planes(u32* to, const Quartets& words) {
#pragma unroll
  for (int i = 0; i < words.size; ++i) to[i / 4 * Bf12::plane_words + 4 * lane_index() + i % 4] = words[i];
}

/// It counts the units that overflow. Unless there is an `overflow` with room for those, they are not whole.
extern "C" __global__ void pack_bf12(const u32* plain, int across, i64 count, u8* strips, u8* overflow,
                                     u32* overflowed) {
  const OwnUnit own{across};
  if (own.index >= count) return;
  Quartets low;
  Quartets high;
#pragma unroll
  for (int i = 0; i < Bf12::quartets; ++i) {
    const u32 first = plain[own.pair_at(i / 2, i % 2)];
    const u32 second = plain[own.pair_at(i / 2, 2 + i % 2)];
    low[i] = __byte_perm(first, second, 0x6420);
    high[i] = __byte_perm(first, second, 0x7531);
  }
  auto* unit = reinterpret_cast<u32*>(own.unit_in(strips));
  store_planes(unit, low);

  const u32 base = base_for(high);
  Quartets flips;
  int exceptions = 0;
#pragma unroll
  for (int i = 0; i < Bf12::quartets; ++i) {
    const u32 nibbles = nibbles_of(high[i / 2 * 2], high[i | 1], base);
    if (i % 2 == 0) unit[2 * Bf12::plane_words + 4 * lane_index() + i / 2] = nibbles;
    flips[i] = high[i] ^ Bf12::high_bytes(nibbles, i % 2, base);
    exceptions += __popc(__vsetne4(flips[i], 0));
  }

  int place = running_sum(exceptions);
  const int all = __shfl_sync(all_lanes, place, warp_size - 1);
  auto* header = reinterpret_cast<u32*>(own.header_in(strips));
  if (all > Bf12::most_exceptions) {
    const u32 number = __shfl_sync(all_lanes, lane_index() == 0 ? atomicAdd(overflowed, 1) : 0, 0);
    if (overflow == nullptr) return;
    u8* kept = overflow + i64{number} * Bf12::overflow_bytes;
    store_planes(reinterpret_cast<u32*>(kept), high);
    if (lane_index() == 0)
      *reinterpret_cast<ulonglong2*>(header) = {Bf12::overflows, reinterpret_cast<u64>(kept)};
    return;
  }
  const auto put = [&](int word, u32 exception) { header[word] = exception | (word == 0 ? base << 24 : 0); };
  if (lane_index() >= all && lane_index() < Bf12::most_exceptions) put(lane_index(), 0);
  if (exceptions == 0) return;
#pragma unroll
  for (int i = 0; i < 4 * Bf12::quartets; ++i) {
    if (const u32 byte = flips[i / 4] >> i % 4 * 8 & 0xff; byte != 0)
      put(--place, Bf12::Exception::at(lane_index(), i / 4, i % 4, byte).word);
  }
}

extern "C" __global__ void unpack_bf12(u32* plain, int across, i64 count, u8* strips) {
  const OwnUnit own{across};
  if (own.index >= count) return;
  const Bf12Bytes bytes{own.unit_in(strips), own.header_in(strips), lane_index()};
#pragma unroll
  for (int i = 0; i < 16; ++i) plain[own.pair_at(i / 4, i % 4)] = bytes.operand(i / 4)[i % 4];
}

}  // namespace kjit::device
