// A block attends for the query heads of one KV head (blockIdx.x), over one worker's keys (blockIdx.y). Its
// warps take tiles of keys in turn, and merge their results through shared memory.
//
// A sequence that several blocks share is merged in one of two ways. If the blocks are a cluster, they write
// to each other's shared memory. Otherwise they leave their parts in the workspace, for a second kernel.

#include "../common/cluster.cuh"
#include "../common/dependent_launch.cuh"
#include "key_ring.cuh"
#include "results.cuh"
#include "warp_attention.cuh"

namespace kjit::device {

template <class Config>
class DecodeAttention {
  using T = typename Config::Element;
  KJIT_CONSTANT int dim = Config::head_dim;
  KJIT_CONSTANT int group = Config::query_heads / Config::kv_heads;
  KJIT_CONSTANT int blocks_per_group = ceil_div(group, Config::heads_per_block);
  KJIT_CONSTANT int threads = Config::warps * warp_size;
  KJIT_CONSTANT int items_per_head = dim / 4;  // an item is what one Partial covers
  KJIT_CONSTANT int inbox_size = ceil_pow2(ceil_div(Config::heads_per_block * items_per_head, 16)) * 16;

 public:
  struct Shared {
    u8 rings[Config::warps][KeyRing<Config>::bytes];
    float records[Config::warps][Config::heads_per_block][Config::record_floats];
    // Only with clusters: each block's part of the items that this one owns.
    float4 inbox_sums[inbox_size];
    float2 inbox_scales[inbox_size];
    alignas(16) Mailbox mailbox;
  };

  DecodeAttention(const DecodeAttentionParams& p, Shared& shared) : p_{p}, shared_{shared}, results_{p} {}

  /// Beside another kernel, it starts once that one has waited for the inputs of both, and ends after it.
  void run() const {
    if (p_.side_by_side) __threadfence();
    attend_to_share();
    if (p_.side_by_side && blockIdx.x + blockIdx.y == 0) wait_for_previous_kernel();
  }

 private:
  void wait_for_inputs() const {
    if (!p_.side_by_side) wait_for_previous_kernel();
  }

  void attend_to_share() const {
    const int worker = blockIdx.y;
    const int warp = warp_index();
    if constexpr (Config::clusters) {
      if (p_.cluster > 1)
        shared_.mailbox.open(owned_items() * p_.cluster * (sizeof(float4) + sizeof(float2)));
    }
    prefetch_inputs<typename Config::Score>(p_.inputs);
    // What needs no tensor is worked out while the previous kernel ends.
    if (p_.lengths.data != nullptr || Config::page_size > 0) wait_for_inputs();
    const Share<Config> share =
        p_.cluster > 0 ? Share<Config>::of_sequence(p_, worker >> log_cluster(), rank(), p_.cluster)
                       : Share<Config>::of_batch(p_, worker);
    Cursor<Config> at{p_, share.sequence, share.count > 0 ? share.begin - share.sequence_begin : 0};
    KeyRing<Config> ring{
        p_, at, share.count, kv_head(), own_heads(), warp, shared_address(shared_.rings[warp])};
    const T* queries = p_.query.row<const T>(0, first_head() + quad());
    if (share.count <= 0) return wait_for_inputs();

#pragma unroll 1
    for (int done = 0; done < share.count;) {
      // For batch invariance every unit is a part, so that no cut depends on other sequences.
      const int steps = Config::batch_invariant ? Config::steps_per_unit
                                                : max(min(at.steps - at.step, share.count - done), 1);
      attend(queries, at, steps, warp, ring, done > 0);
      if constexpr (Config::clusters) {
        if (p_.cluster > 1) return merge_in_cluster(at.sequence);
      }

      const int slot = slot_of<Config>(worker, at.sequence, share.begin + done);
      merge_warps([&](int item, const Partial& total) {
        if (steps == at.steps) return results_.finish(total, at.sequence, head_of(item), first_dim_of(item));
        total.store<dim>(results_.record(slot, head_of(item)), first_dim_of(item));
      });
      done += steps;
      at.step += steps - 1;
      at.advance(p_);
    }
  }

  static int kv_head() { return blockIdx.x / blocks_per_group; }
  static int first_in_group() { return blockIdx.x % blocks_per_group * Config::heads_per_block; }
  static int first_head() { return kv_head() * group + first_in_group(); }
  static int heads() { return min(Config::heads_per_block, group - first_in_group()); }
  static Range own_heads() { return {first_head(), first_head() + heads()}; }
  static int items() { return heads() * items_per_head; }
  static int head_of(int item) { return first_head() + item / items_per_head; }
  static int first_dim_of(int item) { return item % items_per_head * 4; }

  /// Leaves every warp's records in shared memory.
  void attend(const T* queries, Cursor<Config> at, int steps, int warp, KeyRing<Config>& ring,
              bool records_in_use) const {
    using Attention = WarpAttention<Config>;
    if (Attention::parks_queries && records_in_use) __syncthreads();
    queries += at.sequence * p_.query.outer_stride;
    wait_for_inputs();
    // The merge kernel reads the lengths as soon as it starts, so it must not start before now. A cluster
    // puts the next kernel off for longer, or that kernel's blocks would be crowded onto the multiprocessors
    // left idle.
    if (p_.cluster == 0) allow_next_kernel();
    const float key_scale = same_type<typename Config::Cached, e4m3> ? p_.key_scale[kv_head()] : 1;
    Attention attention{queries, p_.query.inner_stride, heads(), Config::scale * key_scale,
                        shared_.records[warp]};
    add_tiles(attention, at, steps, warp, ring);
    allow_next_kernel();
    if (!Attention::parks_queries && records_in_use) __syncthreads();
    attention.store();
    __syncthreads();
  }

  void add_tiles(WarpAttention<Config>& attention, Cursor<Config> at, int steps, int warp,
                 KeyRing<Config>& ring) const {
    const DecodeSnippets<Config> snippets{p_, at, own_heads()};
#pragma unroll 1
    for (const int stop = at.step + steps; at.step < stop; ++at.step) {
      const int first = at.tile(warp);
      const u32 keys = ring.next_keys();
      if (first >= at.end_key || ring.sight() == Sight::none) continue;
      attention.add_tile(
          keys, ring.row_scales(),
          [&](int row, int head) {
            return (ring.sight() == Sight::all || snippets.sees(head, first + row)) & at.attends(first + row);
          },
          [&](float score, int row, int own) { return snippets.score(score, own, first + row); },
          [&] { return ring.values(); });
    }
  }

  /// Calls `use(item, total)` for each of the block's items.
  template <class Use>
  void merge_warps(const Use& use) const {
#pragma unroll 2
    for (int first = 0; first < Config::heads_per_block * items_per_head; first += threads) {
      const int item = first + threadIdx.x;
      if (item >= items()) continue;
      use(item, merge_partials<Config::warps>(Config::warps, 1, [&](int warp) {
            return Partial::load<dim>(shared_.records[warp][item / items_per_head], first_dim_of(item));
          }));
    }
  }

  // In a cluster, each block owns a run of the items, and is sent every block's part of them.

  int log_cluster() const { return 31 - __clz(p_.cluster); }
  int rank() const { return blockIdx.y & (p_.cluster - 1); }
  int log_run() const { return 31 - __clz(inbox_size) - log_cluster(); }
  int owned_items() const { return min(max(items() - (rank() << log_run()), 0), 1 << log_run()); }

  void merge_in_cluster(int sequence) const {
    Mailbox::wait_until_all_open();
    merge_warps([&](int item, const Partial& total) {
      const int owner = item >> log_run();
      const int place = item + (rank() - owner) * (1 << log_run());
      shared_.mailbox.send(owner, &shared_.inbox_sums[place], total.sum);
      shared_.mailbox.send(owner, &shared_.inbox_scales[place], float2{total.level, total.weight});
    });
    shared_.mailbox.wait();

    const int log_lanes = log_lanes_for(p_.cluster);
#pragma unroll 1
    for (int first = 0; first < owned_items(); first += threads >> log_lanes) {
      const int own = first + (threadIdx.x >> log_lanes);
      const Partial total =
          merge_partials<4>(own < owned_items() ? p_.cluster : 0, 1 << log_lanes, [&](int part) {
            const int place = (part << log_run()) + own;
            return Partial{shared_.inbox_sums[place], shared_.inbox_scales[place].x,
                           shared_.inbox_scales[place].y};
          });
      const int item = (rank() << log_run()) + own;
      if (own < owned_items() && threadIdx.x % (1 << log_lanes) == 0)
        results_.finish(total, sequence, head_of(item), first_dim_of(item));
    }
  }

  const DecodeAttentionParams& p_;
  Shared& shared_;
  AttentionResults<Config> results_;
};

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(Config::warps * 32, 1)
    decode_attention(const __grid_constant__ kjit::device::DecodeAttentionParams params) {
  using Kernel = kjit::device::DecodeAttention<Config>;
  extern __shared__ __align__(128) unsigned char shared[];
  static_assert(!Config::clusters || sizeof(Kernel::Shared) == Config::shared_bytes);
  Kernel{params, *reinterpret_cast<Kernel::Shared*>(shared)}.run();
}

extern "C" __global__ void __launch_bounds__(Config::merge_threads)
    decode_attention_merge(const __grid_constant__ kjit::device::DecodeAttentionParams params) {
  kjit::device::allow_next_kernel();
  kjit::device::AttentionResults<Config>{params}.merge_job();
}
