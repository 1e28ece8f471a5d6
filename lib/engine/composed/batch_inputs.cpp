#include "engine/composed/batch_inputs.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/math.hpp"
#include "kv_cache/shared_keys.hpp"

namespace kjit::models {
namespace {

constexpr int least_graph_pages = 2;

std::span<int> elements(const TensorView& view) {
  return {static_cast<int*>(view.data), static_cast<std::size_t>(view.shape.elements())};
}

}  // namespace

device::PassInputs DeviceBatch::as_params(int group) const {
  const auto at = [](const TensorView& view) { return elements(view).data(); };
  const Group first = groups.empty() ? Group{} : groups[group];
  return {shape.sequences,
          shape.pages,
          static_cast<int>(groups.size()),
          shape.tokens + shape.sequences * shape.pages,
          at(offsets),
          at(shifts),
          at(tokens),
          at(positions),
          at(lengths),
          at(slots),
          at(first.places),
          at(first.table),
          at(shared.own_lengths)};
}

BatchInputs::BatchInputs(Arena& arena, const CacheLayout& layout) : stream_{arena.stream}, layout_{layout} {
  std::int64_t size = 0;
  for (BatchShape shape : largest()) {
    shape.sharing = layout.shares_keys() ? 1 : 0;
    shape.widens = layout.wide_pages > 0;
    size = std::max(size, lay_out(shape, {}).size);
  }
  arena.add(memory_, DType::i32, {size});
}

BatchShape BatchInputs::shape_of(const Pass& pass) const {
  const int pages = ceil_div(std::ranges::max_element(pass.pieces, {}, &Piece::end)->end(), page_tokens);
  const bool snapshots =
      std::ranges::any_of(pass.pieces, [](const Piece& piece) { return piece.first_snapshot.has_value(); });
  const auto sequences = static_cast<int>(pass.pieces.size());
  const int sharing = pass.shared.empty() ? 0 : sharing_pieces(pass, layout_);
  return {pass.tokens,
          sequences,
          pages,
          pass.singles(),
          pass.reach,
          snapshots && layout_.recurrent,
          sharing == sequences ? pass.tokens : sharing,
          sharing < sequences && widens(pass)};
}

/// A few tokens read each key about once anyway.
bool BatchInputs::widens(const Pass& pass) const {
  constexpr int least_tokens = 64;
  const std::span prompts = std::span{pass.pieces}.subspan(pass.singles());
  std::int64_t pages = 0;
  for (const Piece& piece : prompts) pages += ceil_div(piece.end(), page_tokens);
  return pages > 0 && pages <= layout_.wide_pages &&
         pass.tokens - pass.singles() >= least_tokens * std::ssize(prompts);
}

BatchShape BatchInputs::padded_shape_of(const Pass& pass) const {
  BatchShape shape = shape_of(pass);
  const bool all_single = shape.tokens == shape.sequences;
  shape.tokens = padded_batch(shape.tokens);
  shape.sequences = padded_batch(shape.sequences);
  shape.pages = std::min(std::max(ceil_pow2(shape.pages), least_graph_pages), layout_.pages_per_sequence());
  shape.singles = all_single ? shape.sequences : 0;
  if (shape.sharing > 0) shape.sharing = shape.tokens;
  shape.widens = false;
  return shape;
}

std::array<BatchShape, 3> BatchInputs::largest() const {
  const int sequences = std::min(layout_.sequences, layout_.chunk);
  const int padded = padded_batch(sequences);
  const int pages = layout_.pages_per_sequence();
  const bool snapshots = layout_.recurrent && layout_.drafts > 0;
  const int shares = layout_.shares_keys() ? 1 : 0;
  // A lone sequence may need no workspace where a shorter one does.
  return {{{layout_.chunk, std::max(sequences, 2), pages, 0, Reach::near, snapshots},
           {padded, padded, pages, padded, Reach::near, snapshots, shares * padded},
           {layout_.rows, std::max(padded, 2), pages, 0, Reach::near, snapshots, shares * layout_.rows}}};
}

DeviceBatch BatchInputs::lay_out(const BatchShape& shape, const TensorView& block) const {
  DeviceBatch batch{shape};
  const auto next = [&](const Dims& dims) {
    int* data = block ? static_cast<int*>(block.data) + batch.size : nullptr;
    batch.size += dims.elements();
    return TensorView{data, DType::i32, block.device, dims};
  };
  batch.tokens = next({shape.tokens});
  batch.positions = next({shape.tokens});
  batch.offsets = next({shape.sequences + 1});
  batch.lengths = next({shape.sequences});
  batch.slots = next({shape.sequences});
  batch.shifts = next({shape.sequences});
  if (shape.snapshots) {
    batch.keep = next({shape.sequences});
    batch.snapshots = next({shape.tokens});
  }
  for (std::size_t group = 0; group < layout_.groups.size(); ++group)
    batch.groups.push_back({next({shape.tokens}), next({shape.sequences, shape.pages})});
  if (shape.sharing > 0)
    batch.shared = {next({shape.sequences + 1}), next({shape.sequences}), next({shape.sequences}),
                    next({shape.sequences, shape.pages})};
  if (shape.widens) batch.wide_table = next({shape.sequences, shape.pages});
  return batch;
}

void BatchInputs::upload(const Pass& pass, const BatchShape& shape) {
  host_.assign(lay_out(shape, {}).size, -1);  // which the ops skip, as a token, a slot or a place
  const DeviceBatch batch = lay_out(shape, {host_.data(), DType::i32, host_device, {host_.size()}});
  std::ranges::fill(elements(batch.offsets), pass.tokens);
  std::ranges::fill(elements(batch.lengths), 0);
  std::ranges::fill(elements(batch.shifts), 0);
  int first = 0;
  int wide_page = 0;
  for (std::size_t i = 0; i < pass.pieces.size(); first += pass.pieces[i++].count) {
    const Piece& piece = pass.pieces[i];
    const std::span positions = elements(batch.positions).subspan(first, piece.count);
    std::iota(positions.begin(), positions.end(), piece.position);
    std::copy_n(piece.tokens, piece.count, &elements(batch.tokens)[first]);
    elements(batch.offsets)[i] = first;
    elements(batch.lengths)[i] = piece.position + piece.count;
    elements(batch.slots)[i] = piece.slot;
    elements(batch.shifts)[i] = piece.shift;
    if (shape.snapshots) elements(batch.keep)[i] = piece.first_snapshot ? 0 : piece.count;
    if (shape.snapshots && piece.first_snapshot)
      std::iota(&elements(batch.snapshots)[first], &elements(batch.snapshots)[first] + piece.count,
                *piece.first_snapshot);
    if (shape.widens && std::cmp_greater_equal(i, shape.singles))
      std::generate_n(&elements(batch.wide_table)[i * shape.pages], ceil_div(piece.end(), page_tokens),
                      [&] { return wide_page++; });
    for (std::size_t group = 0; group < batch.groups.size(); ++group) {
      const std::vector<int>& pages = piece.tables[group].pages;
      std::ranges::transform(positions, &elements(batch.groups[group].places)[first], [&](int position) {
        return pages[position / page_tokens] * page_tokens + position % page_tokens;
      });
      std::copy_n(pages.begin(), ceil_div(piece.end(), page_tokens),
                  &elements(batch.groups[group].table)[i * shape.pages]);
    }
  }
  if (shape.sharing > 0) fill_shared(pass, batch);
  stream_.copy(memory_.data, host_.data(), host_.size() * sizeof(int));
}

/// What lies between two runs is one more, with no keys, since the merge reads a result for every token.
void BatchInputs::fill_shared(const Pass& pass, const DeviceBatch& batch) const {
  const auto& [offsets, lengths, own_lengths, own_table] = batch.shared;
  const BatchShape& shape = batch.shape;
  const auto bring_together = [&](int first, int end, int pages) {
    if (first == end) return;
    const int last = end < shape.sequences ? elements(batch.offsets)[end] : shape.tokens;
    std::ranges::fill(elements(offsets).subspan(first + 1, end - first), std::min(last, shape.sharing));
    for (int i = first; i < end; ++i) {
      elements(lengths)[i] = pages * page_tokens;
      elements(own_lengths)[i] = elements(batch.lengths)[i] - pages * page_tokens;
      std::copy_n(&elements(batch.groups[layout_.group_of(0)].table)[i * shape.pages + pages],
                  shape.pages - pages, &elements(own_table)[i * shape.pages]);
    }
  };
  elements(offsets)[0] = 0;
  int done = 0;
  for (const SharedKeys& run : pass.shared) {
    bring_together(done, run.first, 0);
    done = run.first + run.count;
    bring_together(run.first, done, run.pages);
  }
  bring_together(done, shape.sequences, 0);
}

}  // namespace kjit::models
