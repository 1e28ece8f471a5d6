// What passes through shared memory for latent attention: the two parts of each tile of keys, and what the
// leading group hands to the following one.
#pragma once

#include "../matrix/ring.cuh"
#include "prefill_copies.cuh"

namespace kjit::device {

/// The following group is a tile behind. That takes Hopper, and the registers that copying threads would
/// need.
KJIT_CONSTANT bool staggered = Config::copy_engine;

/// One group sends it and goes on, and the other waits for it. It must have been received before it is sent
/// again.
template <int Name>
struct GroupSignal {
  static void send() { arrive_at<Name, 2 * group_threads>(); }
  static void receive() { sync_threads_at<Name, 2 * group_threads>(); }
};

/// From each thread of the leading group to its twin, which releases it before the next is given.
class Handover {
  using Given = GroupSignal<1>;
  using Released = GroupSignal<2>;
  using Turn = GroupSignal<4>;  // the following group's, at the tensor cores

  template <class T>
  using Words = Array<uint2, sizeof(T) / sizeof(uint2)>;

 public:
  explicit Handover(u32 address) : address_{address} {}

  template <class T>
  void give(const T& value) const {
    const auto words = __builtin_bit_cast(Words<T>, value);
#pragma unroll
    for (int i = 0; i < words.size; ++i) word(i) = words[i];
    Given::send();
  }

  template <class T>
  T take() const {
    Given::receive();
    Words<T> words;
#pragma unroll
    for (int i = 0; i < words.size; ++i) words[i] = word(i);
    return __builtin_bit_cast(T, words);
  }

  static void pass_turn() { Turn::send(); }
  static void wait_for_release() { Released::receive(); }

  /// racecheck reports a race unless the reader has waited since it read, so this waits for every value.
  static void release_in_turn() {
    Turn::receive();
    Released::send();
  }

 private:
  uint2& word(int index) const {
    auto* words = reinterpret_cast<uint2*>(const_cast<u8*>(shared_pointer(address_)));
    return words[index * group_threads + threadIdx.x % group_threads];
  }

  u32 address_;
};

/// When the groups are staggered, the fronts need a stage more. The queries' front makes room for it: it
/// comes like a tile's, and then stays in registers.
struct LatentTiles {
  KJIT_CONSTANT int front_stages = Config::stages + staggered;
  KJIT_CONSTANT int front_bytes = bytes_of(Side::front, Config::tile_keys);
  KJIT_CONSTANT int back_bytes = bytes_of(Side::back, Config::tile_keys);
  KJIT_CONSTANT int stages = front_stages + Config::stages;
  KJIT_CONSTANT Side stored_queries = staggered ? Side::back : Side::keys;
  static_assert(!staggered || Config::tile_keys == group_rows);

  LatentTiles(u32 barriers, u32 address)
      : fronts{{}, barriers, address, uniform(rank_in_pair())},
        backs{
            {}, barriers + 16 * front_stages, address + front_stages * front_bytes, uniform(rank_in_pair())},
        handover{address + front_stages * front_bytes + Config::stages * back_bytes} {}

  /// Both groups read a front, and only the leading one a back.
  void initialize(int fillers) const {
    fronts.initialize(8, fillers);
    backs.initialize(4, fillers);
  }

  template <class Copies>
  void begin_job(Copies& copies, const PrefillJob& job) {
    if constexpr (staggered) copies.template copy_queries<Side::front>(fronts.claim(), job);
  }

  template <class Copies>
  void copy_keys(Copies& copies, const PrefillJob& job, int tile, u32 page) {
    copies.template copy_tile<Side::front>(fronts.claim(), job, tile, page);
    copies.template copy_tile<Side::back>(backs.claim(), job, tile, page);
  }

  template <class Copies>
  static void copy_values(Copies& /*copies*/, const PrefillJob& /*job*/, int /*tile*/, u32 /*page*/) {}

  void finish_filling() {
    fronts.finish_filling();
    backs.finish_filling();
  }

  BasicRing<FixedRingShape<front_stages, front_bytes, Config::paired>> fronts;
  BasicRing<FixedRingShape<Config::stages, back_bytes, Config::paired>> backs;
  Handover handover;
};

}  // namespace kjit::device
