// A block that works through jobs of attention: its loaders, and the rings that they fill for its groups.
#pragma once

#include "../common/dependent_launch.cuh"
#include "../matrix/roles.cuh"
#include "prefill_copies.cuh"
#include "prefill_plan.cuh"

namespace kjit::device {

template <bool ByEngine, int BlockRows>
struct CopiesBy : ThreadCopies<BlockRows> {
  using ThreadCopies<BlockRows>::ThreadCopies;
};

#if KJIT_HOPPER
template <int BlockRows>
struct CopiesBy<true, BlockRows> : EngineCopies<BlockRows> {
  using EngineCopies<BlockRows>::EngineCopies;
};
#endif

template <class AnyRing>
TakenStage take_copied(AnyRing& ring) {
  const TakenStage stage = ring.take();
  if constexpr (!Config::copy_engine) order_for_products();
  return stage;
}

/// A job's queries. Each thread releases them itself, which also says that it is done with the job before.
template <int Groups, int Bytes>
struct QueryRing : FixedRing<1, Bytes> {
  QueryRing(u32 barriers, u32 address) : FixedRing<1, Bytes>{{}, barriers, address} {}

  void initialize(int fillers) const { this->initialize_for(fillers, Groups * group_threads); }
  void release() const { this->empty(0).arrive(); }
};

/// `Tiles` has the rings of keys and values, and says what goes into them.
template <int Groups, int BlockRows, class Tiles>
class PrefillBlock {
  using Copies = CopiesBy<Config::copy_engine, BlockRows>;

  struct Header {
    u64 query_barriers[2];
    u64 tile_barriers[Tiles::stages][2];
    PrefillJob jobs[2];  // the next is announced before this one's results are stored
    Tickets tickets;
  };
  static_assert(sizeof(Header) <= prefill_header_bytes);

 public:
  using Team = Roles<Groups, Copies::threads>;

  explicit PrefillBlock(const PrefillAttentionParams& params) : p_{params} {
    if (Config::copy_engine && warp_index() == 4 * Groups && elected()) {
      prefetch_tensor_map(p_.query_map);
      prefetch_tensor_map(p_.key_map);
      prefetch_tensor_map(p_.value_map);
    }
    queries_.initialize(Copies::arrivals + 1);
    tiles_.initialize(Copies::arrivals);
    header().tickets.initialize();
    if constexpr (hopper) publish_barriers();
    __syncthreads();
    if constexpr (Config::paired) meet_cluster();
  }

 protected:
  KJIT_CONSTANT int query_bytes = bytes_of(Tiles::stored_queries, BlockRows);

  /// The loaders' work.
  void load() {
    JobQueue<Copies::threads> queue{p_, header().tickets};
    Copies copies{p_};
    if (Config::masks || p_.ragged.offsets.data != nullptr) wait_for_previous_kernel();
    PrefillJob job = queue.take();
    wait_for_previous_kernel();
    int number = 0;
#pragma unroll 1
    for (; job.tiles.size() > 0; job = queue.take()) {
      const auto tile = [&](int turn) { return tile_at(p_, job, turn).index; };
      u32 page = copies.look_up(job, tile(job.tiles.begin));
      u32 next_page = copies.look_up(job, tile(job.tiles.begin + 1));
      tiles_.begin_job(copies, job);
      tiles_.copy_keys(copies, job, tile(job.tiles.begin), page);
      copies.template copy_queries<Tiles::stored_queries>(announce(job, number++), job);
#pragma unroll 1
      for (int turn = job.tiles.begin; turn < job.tiles.end; ++turn) {
        const u32 later_page = copies.look_up(job, tile(turn + 2));
        if (turn + 1 < job.tiles.end) {
          tiles_.copy_keys(copies, job, tile(turn + 1), next_page);
        } else {
          queue.ask_for_next();
        }
        tiles_.copy_values(copies, job, tile(turn), page);
        page = next_page;
        next_page = later_page;
      }
    }
    copies.finish();
    const Stage last = announce(job, number);
    if (threadIdx.x % Copies::threads < Copies::arrivals) last.full.arrive();
    if constexpr (Config::paired) tiles_.finish_filling();
  }

  /// A group's work: it calls `attend(job, its count of tiles, its queries' address)`.
  template <class Attend>
  void for_each_job(const Attend& attend) {
    wait_for_previous_kernel();
    allow_next_kernel();  // only now, so that the merging blocks can read the plan at once
#pragma unroll 1
    for (int number = 0;; ++number) {
      const u32 queries = queries_.take().address;
      const PrefillJob& job = header().jobs[number % 2];
      const int tiles = uniform(job.tiles.size());
      if (tiles == 0) break;
      attend(job, tiles, queries);
    }
  }

  const PrefillAttentionParams& p_;
  int group_ = warp_index() / 4;
  u32 base_ = uniform(shared_address(&header()));
  QueryRing<Groups, query_bytes> queries_{base_, base_ + prefill_header_bytes};
  Tiles tiles_{base_ + u32{sizeof(Header::query_barriers)}, base_ + prefill_header_bytes + query_bytes};

 private:
  static Header& header() {
    extern __shared__ __align__(1024) u8 attention_memory[];
    return *reinterpret_cast<Header*>(attention_memory);
  }

  /// A job goes to the groups with its queries.
  Stage announce(const PrefillJob& job, int number) {
    const Stage stage = queries_.claim();
    if (threadIdx.x % Copies::threads == 0) {
      header().jobs[number % 2] = job;
      stage.full.arrive();
    }
    __syncwarp();
    return stage;
  }
};

}  // namespace kjit::device
