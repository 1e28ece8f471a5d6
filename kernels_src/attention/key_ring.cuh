// One warp's stream of keys and values, through a ring of tiles in shared memory that is its own. It runs
// ahead from one sequence into the next, so memory stays busy while a sequence's result is merged.
#pragma once

#include "decode_snippets.cuh"

namespace kjit::device {

template <class Config>
class KeyRing {
  using Cached = typename Config::Cached;
  using Copier = TileCopier<Config>;
  KJIT_CONSTANT int tile_bytes = Copier::tile_bytes;
  KJIT_CONSTANT bool paged = Config::page_size > 0;
  KJIT_CONSTANT bool small_pages = paged && Config::page_size < tile_keys;

 public:
  KJIT_CONSTANT int bytes = Config::stages * 2 * tile_bytes + row_scale_bytes<Config>(Config::stages);

  /// For `steps` steps from `start`. Keys that are not attended to are not read, and become zeros.
  KeyRing(const DecodeAttentionParams& p, const Cursor<Config>& start, int steps, int head, Range query_heads,
          int warp, u32 shared)
      : p_{p},
        ahead_{start},
        steps_left_{steps},
        warp_{warp},
        shared_{shared},
        keys_{p.keys.row<const Cached>(0, head, 0) + Copier::own_dim()},
        values_{p.values.row<const Cached>(0, head, 0) + Copier::own_dim()},
        row_scales_{p.row_scales.row<const u32>(0, head, 0)},
        page_{find_page()},
        sights_{query_heads} {}

  /// The address of the next tile of keys, once it has arrived. It gives up the tiles before.
  u32 next_keys() {
    __syncwarp();
#pragma unroll 1
    for (; vacant_ > 0; --vacant_) fetch();
    vacant_ = 1;
    wait_for_copies<2 * Config::stages - 1>();
    __syncwarp();
    return stage_address();
  }

  /// Of those keys. A tile that the mask hides was not copied.
  Sight sight() const {
    return Config::masks ? Sight(fetched_sights_ >> 2 * (Config::stages - 1) & 3) : Sight::all;
  }

  /// Their values, which may arrive while the keys are in use.
  u32 values() const {
    wait_for_copies<2 * Config::stages - 2>();
    __syncwarp();
    return stage_address() + tile_bytes;
  }

  /// Theirs, which came with the keys.
  u32 row_scales() const { return scales_address() + stage_ * tile_keys * 4; }

 private:
  u32 scales_address() const { return shared_ + Config::stages * 2 * tile_bytes; }
  u32 stage_address() const { return shared_ + stage_ * 2 * tile_bytes; }

  /// The page of the whole tile or, if pages are smaller than tiles, of the row with this thread's number.
  int find_page() const {
    if constexpr (!paged) return ahead_.sequence;
    const int first = ahead_.tile(warp_);
    const int key = small_pages ? first + threadIdx.x % tile_keys : max(first, ahead_.begin_key());
    return ahead_.attends(key) ? p_.page_table.narrow(ahead_.sequence * p_.page_table_stride +
                                                      key / max(Config::page_size, 1))
                               : 0;
  }

  void fetch() {
    const Cursor<Config> at = ahead_;
    const int page = min(static_cast<u32>(page_), p_.last_page);
    const Sight sight =
        steps_left_ > 0 && at.tile(warp_) < at.end_key ? sights_.of(p_, at, warp_) : Sight::none;
    const bool wanted = sight != Sight::none;
    fetched_sights_ = fetched_sights_ << 2 | static_cast<u32>(sight);
    // The next page is looked up first, since a load returns only after the copies that went before it.
    if (--steps_left_ > 0) {
      ahead_.advance(p_);
      page_ = find_page();
    }
    if (wanted) copy_tile(at, keys_, p_.keys, page, stage_address());
    if (Config::row_scales && wanted) {
      const int key = at.tile(warp_) + threadIdx.x % tile_keys;
      copy_row_scales(scales_address(), stage_, place_of(row_scales_, p_.row_scales, page, key),
                      at.attends(key));
    }
    commit_copies();
    if (wanted) copy_tile(at, values_, p_.values, page, stage_address() + tile_bytes);
    commit_copies();
    stage_ = stage_ + 1 == Config::stages ? 0 : stage_ + 1;
  }

  template <class T>
  static const T* place_of(const T* first, const Cache<const void>& cache, int page, int key) {
    return first + page * cache.page_stride +
           (paged ? key & (Config::page_size - 1) : key) * cache.row_stride;
  }

  void copy_tile(const Cursor<Config>& at, const Cached* own_piece, const Cache<const void>& cache, int page,
                 u32 tile) const {
    const int key = at.tile(warp_) + Copier::own_row();
    const Cached* from = place_of(own_piece, cache, page, key);
#pragma unroll(small_pages ? 2 : tile_keys)
    for (int row = 0; row < tile_keys;
         row += Copier::rows_at_once, from += Copier::rows_at_once * cache.row_stride) {
      if constexpr (small_pages)
        from = place_of(own_piece, cache, __shfl_sync(all_lanes, page, Copier::own_row() + row), key + row);
      copier_.copy(tile, row, from, at.attends(key + row));
    }
  }

  const DecodeAttentionParams& p_;
  Cursor<Config> ahead_;
  int steps_left_;
  int warp_;
  u32 shared_;
  const Cached* keys_;  // this thread's piece of the head's first row
  const Cached* values_;
  const u32* row_scales_;
  int page_;
  TileSights<Config> sights_;
  u32 fetched_sights_ = 0;  // the latest in the lowest two bits
  Copier copier_;
  int stage_ = 0;
  int vacant_ = Config::stages;
};

}  // namespace kjit::device
