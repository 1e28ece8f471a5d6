#include "kv_cache/shared_keys.hpp"

namespace kjit::models {
namespace {

/// Adds the best runs among some pieces: one for them all, or those of the branches where they first part.
/// `common[i]` counts the pages of both piece `first + i` and the next.
void add_runs(std::span<const int> common, int first, std::vector<SharedKeys>& runs) {
  if (common.empty()) return;
  const SharedKeys whole{first, static_cast<int>(common.size()) + 1, std::ranges::min(common)};
  const std::size_t before = runs.size();
  for (auto begin = common.begin(); begin != common.end();) {
    const auto end = std::find(begin, common.end(), whole.pages);
    add_runs({begin, end}, first + static_cast<int>(begin - common.begin()), runs);
    begin = end == common.end() ? end : end + 1;
  }
  if (whole.spared_pages() <= spared_pages(std::span{runs}.subspan(before))) return;
  runs.resize(before);
  runs.push_back(whole);
}

}  // namespace

int sharing_pieces(const Pass& pass, const CacheLayout& layout) {
  return pass.decodes() && pass.tokens <= layout.rows ? static_cast<int>(pass.pieces.size()) : pass.singles();
}

std::vector<SharedKeys> find_shared_keys(const Pass& pass, const CacheLayout& layout) {
  if (!layout.shares_keys()) return {};
  const auto full_pages = [&](const Piece& piece) {
    return std::span{piece.tables[layout.group_of(0)].pages}.first(piece.position / page_tokens);
  };
  std::vector<int> common;
  for (int i = 1, end = sharing_pieces(pass, layout); i < end; ++i) {
    const std::span own = full_pages(pass.pieces[i]);
    common.push_back(
        static_cast<int>(std::ranges::mismatch(own, full_pages(pass.pieces[i - 1])).in1 - own.begin()));
  }
  std::vector<SharedKeys> runs;
  add_runs(common, 0, runs);
  if (spared_pages(runs) < layout.least_spared_pages) runs.clear();
  return runs;
}

std::int64_t spared_pages(std::span<const SharedKeys> runs) {
  std::int64_t pages = 0;
  for (const SharedKeys& run : runs) pages += run.spared_pages();
  return pages;
}

}  // namespace kjit::models
