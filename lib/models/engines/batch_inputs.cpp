#include "models/engines/batch_inputs.hpp"

#include <algorithm>
#include <numeric>

#include "core/math.hpp"

namespace kjit::models {
namespace {

constexpr int least_graph_pages = 2;

/// A product's tiles take rows in eights.
int padded_batch(int sequences) { return sequences < 8 ? ceil_pow2(sequences) : round_up(sequences, 8); }

std::span<int> elements(const TensorView& view) {
  return {static_cast<int*>(view.data), static_cast<std::size_t>(view.shape.elements())};
}

}  // namespace

BatchInputs::BatchInputs(Arena& arena, const CacheLayout& layout) : stream_{arena.stream}, layout_{layout} {
  arena.add(memory_, DType::i32,
            {std::max(lay_out(largest(true), {}).size, lay_out(largest(false), {}).size)});
}

BatchShape BatchInputs::shape_of(const Pass& pass, int singles) {
  const int pages = ceil_div(std::ranges::max_element(pass.pieces, {}, &Piece::end)->end(), page_tokens);
  return {pass.tokens, static_cast<int>(pass.pieces.size()), pages, singles, pass.reach};
}

BatchShape BatchInputs::padded_shape_of(const Pass& pass) const {
  const int rows = padded_batch(pass.tokens);
  const int pages = std::max(ceil_pow2(shape_of(pass, 0).pages), least_graph_pages);
  return {rows, rows, std::min(pages, layout_.pages_per_sequence()), rows, pass.reach};
}

BatchShape BatchInputs::largest(bool decodes) const {
  const int sequences = std::min(layout_.sequences, layout_.chunk);
  if (const int rows = padded_batch(sequences); decodes)
    return {rows, rows, layout_.pages_per_sequence(), rows};
  // A lone sequence may need no workspace where a shorter one does.
  return {layout_.chunk, std::max(sequences, 2), layout_.pages_per_sequence(), 0};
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
  for (std::size_t group = 0; group < layout_.groups.size(); ++group)
    batch.groups.push_back({next({shape.tokens}), next({shape.sequences, shape.pages})});
  return batch;
}

void BatchInputs::upload(const Pass& pass, const BatchShape& shape) {
  host_.assign(lay_out(shape, {}).size, -1);  // which the ops skip, as a token, a slot or a place
  const DeviceBatch batch = lay_out(shape, {host_.data(), DType::i32, host_device, {host_.size()}});
  std::ranges::fill(elements(batch.offsets), pass.tokens);
  std::ranges::fill(elements(batch.lengths), 0);
  int first = 0;
  for (std::size_t i = 0; i < pass.pieces.size(); first += pass.pieces[i++].count) {
    const Piece& piece = pass.pieces[i];
    const std::span positions = elements(batch.positions).subspan(first, piece.count);
    std::iota(positions.begin(), positions.end(), piece.position);
    for (int index = 0; index < piece.count; ++index) elements(batch.tokens)[first + index] = piece.id(index);
    elements(batch.offsets)[i] = first;
    elements(batch.lengths)[i] = piece.end();
    elements(batch.slots)[i] = piece.slot;
    for (std::size_t group = 0; group < batch.groups.size(); ++group) {
      const std::vector<int>& pages = piece.tables[group].pages;
      std::ranges::transform(positions, &elements(batch.groups[group].places)[first], [&](int position) {
        return pages[position / page_tokens] * page_tokens + position % page_tokens;
      });
      std::copy_n(pages.begin(), ceil_div(piece.end(), page_tokens),
                  &elements(batch.groups[group].table)[i * shape.pages]);
    }
  }
  stream_.copy(memory_.data, host_.data(), host_.size() * sizeof(int));
}

}  // namespace kjit::models
