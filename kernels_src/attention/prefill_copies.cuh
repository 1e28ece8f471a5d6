// Two ways to bring a job's queries, keys and values into swizzled panels. Either way, values that may not be
// read become zeros: their weights are zero, but they might be NaN.
//
// A thread looks up one page of each tile, two tiles ahead, and its warp shares them.
#pragma once

#include "../common/fp8.cuh"
#include "../matrix/stage.cuh"
#include "prefill_jobs.cuh"

namespace kjit::device {

/// A latent key comes in two parts. Its front is the first half of its value, or a panel more: then
/// the group that adds those values takes about as long as the other's softmax.
enum class Side { keys, values, front, back };

KJIT_CONSTANT int front_dims =
    Config::value_dim / 2 + (Config::copy_engine && Config::value_dim == 512 ? panel_columns : 0);

constexpr int first_dim_of(Side side) { return side == Side::back ? front_dims : 0; }

constexpr int dims_of(Side side) {
  if (side == Side::front) return front_dims;
  return side == Side::values ? Config::value_dim : Config::head_dim - first_dim_of(side);
}

constexpr int panels_of(Side side) { return ceil_div(dims_of(side), panel_columns); }
constexpr int bytes_of(Side side, int rows) { return panels_of(side) * rows * panel_row_bytes; }

KJIT_CONSTANT int key_panel_bytes = Config::tile_keys * panel_row_bytes;

inline int row_in_page(int key) { return Config::page_size > 0 ? key & (Config::page_size - 1) : key; }

inline u32 page_holding(const PrefillAttentionParams& p, const PrefillJob& job, int key, bool wanted) {
  if constexpr (Config::page_size == 0) return job.sequence;
  return wanted ? p.page_table.narrow(job.sequence * p.page_table_stride + key / max(Config::page_size, 1))
                : 0;
}

#if KJIT_HOPPER
/// By TMA, in pieces that lie in one page. One warp drives it. Each block of a pair copies
/// half of a tile's keys for both.
template <int BlockRows>
class EngineCopies {
  KJIT_CONSTANT int piece = Config::piece_keys;
  KJIT_CONSTANT int nowhere = -1;  // a page that reads as zeros
  KJIT_CONSTANT int own_keys = Config::tile_keys / job_sharers;
  // Each unrolled copy takes registers, and latent attention's loader has few. It also slows each new
  // snippet's compile.
  KJIT_CONSTANT int unrolled_pieces =
      Config::halved || Config::masks || Config::scores_by_key ? 1 : own_keys / piece;
  KJIT_CONSTANT int unrolled_panels = Config::halved ? 2 : panels_of(Side::keys);

 public:
  KJIT_CONSTANT int threads = warp_size;
  KJIT_CONSTANT int arrivals = 1;

  explicit EngineCopies(const PrefillAttentionParams& p) : p_{p} {}

  u32 look_up(const PrefillJob& job, int tile) const {
    const int key = first_own_key(tile) + lane_index() * piece;
    return page_holding(p_, job, key, lane_index() * piece < own_keys && reaches(job, key));
  }

  template <Side Which>
  void copy_queries(const Stage& stage, const PrefillJob& job) const {
    if (!elected()) return;
    stage.full.arrive_expecting(bytes_of(Which, p_.tile_tokens * Config::heads_per_block));
#pragma unroll unrolled_panels
    for (int panel = 0; panel < panels_of(Which); ++panel)
      stage.load(panel * BlockRows * panel_row_bytes, p_.query_map,
                 {first_dim_of(Which) + panel * panel_columns, first_head_of(job), job.tokens.begin, 0},
                 Eviction{true});
  }

  template <Side Which>
  void copy_tile(const Stage& stage, const PrefillJob& job, int tile, u32 own_page) const {
    const TensorMap& map = Which == Side::values ? p_.value_map : p_.key_map;
    const int first = first_own_key(tile);
    const int head = kv_head_of(first_head_of(job));
    const Eviction either[] = {Eviction{false}, Eviction{true}};  // a branch here would slow the copies
    const Eviction eviction =
        job.alone && head_blocks == Config::kv_heads * job_sharers ? either[1] : either[0];
    const auto copy = [&](const TensorMap& from, int row, int page) {
      if (!elected()) return;
#pragma unroll unrolled_panels
      for (int panel = 0; panel < panels_of(Which); ++panel) {
        const int offset = panel * key_panel_bytes + (first_own_key(0) + row) * panel_row_bytes;
        const int4 place{first_dim_of(Which) + panel * panel_columns, row_in_page(first + row), head, page};
        Config::paired ? stage.load_into_pair(offset, from, place, eviction)
                       : stage.load(offset, from, place, eviction);
      }
    };
    if (elected()) stage.full.arrive_expecting(bytes_of(Which, Config::tile_keys));
    if (Config::page_size == 0 && p_.whole_tiles) return copy(map, 0, 0);
    own_page = min(own_page, p_.last_page);
    if (job.keys.begin <= first && first + own_keys <= job.keys.end) {
#pragma unroll unrolled_pieces
      for (int row = 0; row < own_keys; row += piece)
        copy(map, row, __shfl_sync(all_lanes, own_page, row / piece));
      return;
    }
#pragma unroll 1
    for (int row = 0; row < own_keys; row += piece) {
      const int page = __shfl_sync(all_lanes, own_page, row / piece);
      const bool some = reaches(job, first + row);
      const bool all = job.keys.holds(first + row) && job.keys.holds(first + row + piece - 1);
      if (all || !some || Which == Side::keys) {
        copy(map, row, some ? page : nowhere);
        continue;
      }
#pragma unroll 1
      for (int one = row; one < row + piece; ++one)
        copy(p_.value_row_map, one, job.keys.holds(first + one) ? page : nowhere);
    }
  }

  void finish() const {}

 private:
  static int first_own_key(int tile) { return tile * Config::tile_keys + rank_in_pair() * own_keys; }

  static bool reaches(const PrefillJob& job, int key) {
    return key < job.keys.end && key + piece > job.keys.begin;
  }

  const PrefillAttentionParams& p_;
};
#endif

/// By a group's threads. Eight take a panel's row, and each warp a quarter of the rows.
template <int BlockRows>
class ThreadCopies {
  using T = Config::Element;
  using Cached = Config::Cached;
  KJIT_CONSTANT bool widens = same_type<Cached, e4m3>;
  KJIT_CONSTANT int warp_keys = Config::tile_keys / 4;

 public:
  KJIT_CONSTANT int threads = group_threads;
  KJIT_CONSTANT int arrivals = group_threads;

  explicit ThreadCopies(const PrefillAttentionParams& p) : p_{p} {}

  u32 look_up(const PrefillJob& job, int tile) const {
    const int key = tile * Config::tile_keys + warp() * warp_keys + lane_index() % warp_keys;
    return page_holding(p_, job, key, job.keys.holds(key));
  }

  template <Side Which>
  void copy_queries(const Stage& stage, const PrefillJob& job) const {
    for_each_row<BlockRows>([&](int row) {
      const int token = job.tokens.begin + row / Config::heads_per_block;
      copy_row<BlockRows, Which>(
          stage, row, p_.query.row<const T>(token, first_head_of(job) + row % Config::heads_per_block),
          token < job.tokens.end);
    });
    stage.full.arrive_after_copies();
  }

  template <Side Which>
  void copy_tile(const Stage& stage, const PrefillJob& job, int tile, u32 own_page) {
    const Cache<const void>& cache = Which == Side::values ? p_.values : p_.keys;
    const int head = kv_head_of(first_head_of(job));
    for_each_row<Config::tile_keys>([&](int row) {
      const int key = tile * Config::tile_keys + row;
      const u32 page = min(__shfl_sync(all_lanes, own_page, row % warp_keys), p_.last_page);
      copy_row<Config::tile_keys, Which>(stage, row, cache.row<const Cached>(page, head, row_in_page(key)),
                                         job.keys.holds(key));
      if constexpr (Config::row_scales)
        copy_async<4>(stage.address + swizzled(row, chunk()) + 8,
                      p_.row_scales.row<const u32>(page, head, row_in_page(key)), job.keys.holds(key));
    });
    if constexpr (!widens) return stage.full.arrive_after_copies();
    commit_copies();
    wait_for_copies<1>();
    widen_earlier();
    earlier_ = stage;
    earlier_side_ = Which;
  }

  void finish() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    if constexpr (widens) widen_earlier();
  }

 private:
  static int warp() { return threadIdx.x % group_threads / warp_size; }
  static int chunk() { return threadIdx.x % 8; }

  template <int Rows, class Visit>
  static void for_each_row(const Visit& visit) {
#pragma unroll 2
    for (int row = 0; row < Rows / 4; row += 4) visit(warp() * (Rows / 4) + row + lane_index() / 8);
  }

  template <int Rows, Side Which, class Stored>
  static void copy_row(const Stage& stage, int row, const Stored* source, bool present) {
#pragma unroll
    for (int panel = 0; panel < panels_of(Which); ++panel) {
      const int column = panel * panel_columns + chunk() * 8;
      copy_async<8 * sizeof(Stored)>(stage.address + panel * Rows * panel_row_bytes + swizzled(row, chunk()),
                                     source + first_dim_of(Which) + column,
                                     present && column < dims_of(Which));
    }
  }

  /// FP8 lands in the first half of each chunk, and any row's scales after that in the first panel. The
  /// thread that copied it widens it there, while the next tile is on its way.
  void widen_earlier() const {
    if (earlier_.address == 0) return;
    for_each_row<Config::tile_keys>([&](int row) {
      auto* place = const_cast<u8*>(shared_pointer(earlier_.address + swizzled(row, chunk())));
      const u32 scales = Config::row_scales ? reinterpret_cast<const u32*>(place)[2] : 0;
#pragma unroll 4
      for (int panel = 0; panel < panels_of(Side::keys); ++panel, place += key_panel_bytes) {
        const uint2 bytes = *reinterpret_cast<const uint2*>(place);
        *reinterpret_cast<uint4*>(place) = Config::row_scales
                                               ? widen_row(bytes, scales, earlier_side_ == Side::values)
                                               : widen_eight<T>(bytes);
      }
    });
    order_for_products();
    earlier_.full.arrive();
  }

  const PrefillAttentionParams& p_;
  Stage earlier_{};
  Side earlier_side_{};
};

}  // namespace kjit::device
