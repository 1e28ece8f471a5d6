// A job's rows are some tokens' query heads that share a KV head, 64 to a group. Its keys and values come
// through a ring, a tile at a time. The softmax of one tile runs while the tensor cores add the values of the
// tile before.

#include "../common/dependent_launch.cuh"
#include "../matrix/roles.cuh"
#include "group_products.cuh"
#include "prefill_copies.cuh"
#include "prefill_plan.cuh"
#include "running_softmax.cuh"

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

template <int Groups>
class PrefillAttention {
  KJIT_CONSTANT int block_rows = Groups * group_rows;

  using T = Config::Element;
  using Copies = CopiesBy<Config::copy_engine, block_rows>;
  using Products = GroupProducts<Config, block_rows>;
  using Softmax = RunningSoftmax<Config>;
  using Scores = typename Products::Scores;
  using Outputs = typename Products::Outputs;

  KJIT_CONSTANT int query_bytes = head_panels * Products::Queries::bytes;
  KJIT_CONSTANT int tile_bytes = head_panels * key_panel_bytes;

  /// With small heads the softmax takes long, and two groups overlap best if their products take turns.
  KJIT_CONSTANT bool takes_turns = hopper && Groups == 2 && Config::head_dim <= 128;

  struct Header {
    u64 query_barriers[2];
    u64 tile_barriers[Config::stages][2];
    PrefillJob jobs[2];  // the next is announced before this one's results are stored
    u32 tickets[2];
  };
  static_assert(sizeof(Header) <= prefill_header_bytes);

 public:
  using Team = Roles<Groups, Copies::threads>;

  explicit PrefillAttention(const PrefillAttentionParams& params) : p_{params} {
    if (Config::copy_engine && warp_index() == 4 * Groups && elected()) {
      prefetch_tensor_map(p_.query_map);
      prefetch_tensor_map(p_.key_map);
      prefetch_tensor_map(p_.value_map);
    }
    queries_.initialize(4 * Groups, Copies::arrivals + 1);
    tiles_.initialize(4 * Groups, Copies::arrivals);
    if constexpr (hopper) publish_barriers();
    __syncthreads();
  }

  void run() {
    Team::assign(
        group_, [&] { load(); }, [&] { multiply(); });
  }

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

  void load() {
    JobQueue<Copies::threads> queue{p_, header().tickets};
    Copies copies{p_};
    if (p_.ragged.offsets.data != nullptr) wait_for_previous_kernel();
    PrefillJob job = queue.take();
    wait_for_previous_kernel();
    int number = 0;
#pragma unroll 1
    for (; job.tiles.size() > 0; job = queue.take()) {
      u32 page = copies.look_up(job, job.tiles.begin);
      u32 next_page = copies.look_up(job, job.tiles.begin + 1);
      copies.template copy_tile<Side::keys>(tiles_.claim(), job, job.tiles.begin, page);
      copies.copy_queries(announce(job, number++), job);
#pragma unroll 1
      for (int tile = job.tiles.begin; tile < job.tiles.end; ++tile) {
        const u32 later_page = copies.look_up(job, tile + 2);
        if (tile + 1 < job.tiles.end) {
          copies.template copy_tile<Side::keys>(tiles_.claim(), job, tile + 1, next_page);
        } else {
          queue.ask_for_next();
        }
        copies.template copy_tile<Side::values>(tiles_.claim(), job, tile, page);
        page = next_page;
        next_page = later_page;
      }
    }
    copies.finish();
    const Stage last = announce(job, number);
    if (threadIdx.x % Copies::threads < Copies::arrivals) last.full.arrive();
  }

  void wait_for_turn() const {
    if constexpr (takes_turns)
      asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(2 * group_threads) : "memory");
  }

  void pass_turn() const {
    if constexpr (takes_turns)
      asm volatile("bar.arrive %0, %1;" ::"r"(2 - group_), "n"(2 * group_threads) : "memory");
  }

  TakenStage take_tile() {
    const TakenStage stage = tiles_.take();
    if constexpr (!Config::copy_engine) order_for_products();
    return stage;
  }

  void multiply() {
    wait_for_previous_kernel();
    allow_next_kernel();  // only now, so that the merging blocks can read the plan at once
    if (group_ == 1) pass_turn();
#pragma unroll 1
    for (int number = 0;; ++number) {
      const TakenStage queries = queries_.take();
      const PrefillJob& job = header().jobs[number % 2];
      const int tiles = uniform(job.tiles.size());
      if (tiles == 0) break;
      if (uniform(job.tokens.size()) * Config::heads_per_block > group_ * group_rows) {
        attend(job, tiles, queries);
      } else {
        sit_out(tiles, queries);
      }
    }
    if (group_ == 0) wait_for_turn();
  }

  /// For a group that has none of the job's rows.
  void sit_out(int tiles, TakenStage queries) {
    __syncwarp();
    queries_.release(queries.index);
#pragma unroll 1
    for (int stage = 0; stage < 2 * tiles; ++stage) {
      const int index = tiles_.take().index;
      __syncwarp();
      tiles_.release(index);
      if (stage % 2 == 1) continue;
      wait_for_turn();
      pass_turn();
    }
  }

  int own_row(int which) const { return group_ * group_rows + Outputs::row_of(0) + which * 8 + quad(); }

  void attend(const PrefillJob& job, int tiles, TakenStage query_stage) {
    const typename Products::OwnQueries queries{query_stage.address + group_ * group_rows * panel_row_bytes};
    const Range clear = clear_tiles(job);
    const float key_scale =
        same_type<Config::Cached, e4m3> ? p_.key_scale[kv_head_of(first_head_of(job))] : 1;
    Scores scores;
    Outputs outputs{};
    Softmax softmax;
    const auto weigh = [&](int tile, TakenStage keys) {
      scores.settle();
      tiles_.release(keys.index);
      Softmax::prepare(scores.fragments, key_scale);
      if (!clear.holds(tile)) hide_unseen(scores, job, tile);
      const auto fading = softmax.weigh(scores.fragments);
      scores.settle();
      return fading;
    };
    const auto finish = [&](TakenStage values) {
      finish_products<0>();
      outputs.settle();
      tiles_.release(values.index);
    };

    const TakenStage first_keys = take_tile();
    wait_for_turn();
    Products::score(scores, queries, first_keys.address);
    pass_turn();
    finish_products<0>();
    if (Products::holds_queries) queries_.release(query_stage.index);
    weigh(0, first_keys);
    TakenStage next = take_tile();
    auto weights = Products::round(scores);
    outputs.settle();
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      wait_for_turn();
      Products::score(scores, queries, next.address);
      const TakenStage values = take_tile();
      Products::add_values(outputs, weights, values.address);
      pass_turn();
      finish_products<1>();
      const auto fading = weigh(tile, next);
      next = take_tile();  // here, its loop keeps ptxas from waiting for the product before the softmax
      finish(values);
      scores.settle();
      weights = Products::round(scores);
      fading.apply(outputs.fragments);
      outputs.settle();
    }
    if (!Products::holds_queries) queries_.release(query_stage.index);
    Products::add_values(outputs, weights, next.address);
    finish(next);
    store(outputs, softmax, job);
  }

  /// Those whose keys every row sees, counted from the job's first.
  static Range clear_tiles(const PrefillJob& job) {
    const int begin = seen_from(job.position + job.tokens.size() - 1, job.keys.end).begin;
    const int end = max(seen_from(job.position, job.keys.end).end, 0);
    return {Config::window > 0 ? uniform(ceil_div(begin, Config::tile_keys) - job.tiles.begin) : 0,
            uniform(end / Config::tile_keys - job.tiles.begin)};
  }

  void hide_unseen(Scores& scores, const PrefillJob& job, int tile) const {
    const int first = (job.tiles.begin + tile) * Config::tile_keys;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Range seen = seen_from(job.position + own_row(row) / Config::heads_per_block, job.keys.end);
      Softmax::hide_all_but(scores.fragments, row, {seen.begin - first, seen.end - first});
    }
  }

  void store(const Outputs& outputs, const Softmax& softmax, const PrefillJob& job) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Partial total = softmax.total(row);
      const int token = own_row(row) / Config::heads_per_block;
      const int head = first_head_of(job) + own_row(row) % Config::heads_per_block;
      const bool present = token < job.tokens.size();
      if (job.slot == unsplit) {
        store_output(outputs, row, total, job.tokens.begin + token, head, present);
      } else if (present) {
        store_record(outputs, row, total, record_of(p_.list, job.slot, token, head));
      }
    }
  }

  void store_output(const Outputs& outputs, int row, const Partial& total, int token, int head,
                    bool present) const {
    const float value_scale = same_type<Config::Cached, e4m3> ? p_.value_scale[kv_head_of(head)] : 1;
    const float share = total.weight == 0 ? 0 : __fdividef(value_scale, total.weight);
    const auto pair = [&](int f) {
      return pack_pair<T>(outputs.fragments[f][2 * row] * share, outputs.fragments[f][2 * row + 1] * share);
    };
    u32* pairs = reinterpret_cast<u32*>(p_.output.row<T>(token, head));
    constexpr int fragments = Config::head_dim / 8;
    // Neighbours swap halves, so that a quad writes a whole sector.
    const bool odd = quad_lane() % 2 == 1;
#pragma unroll
    for (int f = 0; f + 1 < fragments; f += 2) {
      const u32 got = __shfl_xor_sync(all_lanes, odd ? pair(f) : pair(f + 1), 1);
      const uint2 four = odd ? uint2{got, pair(f + 1)} : uint2{pair(f), got};
      if (present) *reinterpret_cast<uint2*>(pairs + 4 * (f + odd) + quad_lane() / 2 * 2) = four;
    }
    if (fragments % 2 == 1 && present) pairs[4 * (fragments - 1) + quad_lane()] = pair(fragments - 1);
    if (present && p_.lse.data != nullptr && quad_lane() == 0)
      *p_.lse.row<float>(token, head) = total.log_sum_exp();
  }

  static void store_record(const Outputs& outputs, int row, const Partial& total, float* record) {
    auto* pairs = reinterpret_cast<float2*>(record);
#pragma unroll
    for (int f = 0; f < Config::head_dim / 8; ++f)
      pairs[4 * f + quad_lane()] = {outputs.fragments[f][2 * row], outputs.fragments[f][2 * row + 1]};
    if (quad_lane() == 0) pairs[Config::head_dim / 2] = {total.level, total.weight};
  }

  const PrefillAttentionParams& p_;
  int group_ = warp_index() / 4;
  u32 base_ = uniform(shared_address(&header()));
  FixedRing<1, query_bytes> queries_{{}, base_, base_ + prefill_header_bytes};
  FixedRing<Config::stages, tile_bytes> tiles_{
      {}, base_ + u32{sizeof(Header::query_barriers)}, base_ + prefill_header_bytes + query_bytes};
};

extern "C" __global__ void __launch_bounds__(PrefillAttention<1>::Team::threads, 1)
    prefill_attention(const __grid_constant__ PrefillAttentionParams params) {
  PrefillAttention<1>{params}.run();
}

extern "C" __global__ void __launch_bounds__(PrefillAttention<Config::most_groups>::Team::threads, 1)
    prefill_attention_wide(const __grid_constant__ PrefillAttentionParams params) {
  if constexpr (Config::most_groups == 2) PrefillAttention<Config::most_groups>{params}.run();
}

extern "C" __global__ void __launch_bounds__(prefill_plan_threads)
    prefill_attention_plan(const __grid_constant__ PrefillAttentionParams params) {
  __shared__ PrefillPlanner::Shared shared;
  allow_next_kernel();
  wait_for_previous_kernel();
  PrefillPlanner{params, shared}.run();
}

extern "C" __global__ void __launch_bounds__(prefill_merge_threads)
    prefill_attention_merge(const __grid_constant__ PrefillAttentionParams params) {
  allow_next_kernel();
  // One block must wait, or the call could seem done before its jobs are.
  const u32 splits = __ldcg(&params.list.counts->splits);
  if (splits > 0 || blockIdx.x == 0) wait_for_previous_kernel();
  if (splits > 0) merge_prefill_parts(params, splits);
}

}  // namespace kjit::device
