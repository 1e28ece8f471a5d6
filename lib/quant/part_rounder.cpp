#include "quant/part_rounder.hpp"

#include <cstring>
#include <numeric>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "model/tensor_parallel/ranks_state.hpp"
#include "runtime/compiler_state.hpp"
#include "runtime/staging.hpp"

namespace kjit::quant {
namespace {

/// On a stream of its own, so that the GPU can go on meanwhile.
ops::LooseWeights download(const Context& context, const std::vector<Rounded>& pieces) {
  const Stream stream{context};
  const auto append = [&]<class T>(const Buffer<T>& from, std::vector<T>& to) {
    to.resize(to.size() + from.size());
    T* place = to.data() + to.size() - from.size();
    Staging::of(context)->download(
        stream, from.size(), sizeof(T),
        [&](std::size_t first, std::size_t count, std::byte* chunk) {
          stream.copy(chunk, from.data() + first, count * sizeof(T));
        },
        [&](std::size_t first, std::size_t count, std::byte* chunk) {
          std::memcpy(place + first, chunk, count * sizeof(T));
        });
  };
  ops::LooseWeights all;
  for (const Rounded& piece : pieces) {
    append(piece.integers, all.integers);
    append(piece.scales, all.scales);
    append(piece.zeros, all.zeros);
    all.row_scales.insert(all.row_scales.end(), piece.row_scales.begin(), piece.row_scales.end());
  }
  return all;
}

}  // namespace

void PartRounder::round(const TensorView& weight, std::span<const models::Source::Part> parts,
                        const GramAccumulator& gram, const Pull& pull) const {
  constexpr int most_rows = 16384;
  std::optional<Rounder> rounder;
  float largest = 0;
  std::int64_t top = 0;
  for (const models::Source::Part& part : parts) {
    const std::int64_t first = std::exchange(top, top + part.shape[0]);
    const auto shape = writer.shape_of(part);
    if (!shape || (ranks && ranks->rank() != 0)) continue;
    blaming(quote(part.name), [&] {
      if (!rounder)
        largest = rounder.emplace(compiler, solver, stream, gram, *shape, DType::bf16, Method::refined)
                      .largest_in(weight);
      const auto pieces = std::make_shared<std::vector<Rounded>>();
      for (std::int64_t row = first; row < top; row += most_rows) {
        const Pull own{pull.of_outputs != nullptr ? pull.of_outputs + row * shape->inputs : nullptr,
                       pull.of_inputs};
        pieces->push_back(
            rounder->round_in_place(weight.slice(0, row, std::min(row + most_rows, top)), own, largest));
      }
      stream.synchronize();
      writer.add(part,
                 [context = context_of(compiler, "quantize"), pieces] { return download(context, *pieces); });
    });
  }
  if (ranks) state_of(*ranks).copy_first(weight, &stream);
}

void PartRounder::add_other_ranks(GramAccumulator& gram) const {
  if (!ranks) return;
  add_other_ranks(gram.packed(stream));
  gram.set_rows(total_over_ranks(gram.rows()));
}

void PartRounder::add_other_ranks(const TensorView& sums) const {
  if (ranks) state_of(*ranks).sum(sums, &stream);
}

std::int64_t PartRounder::total_over_ranks(std::int64_t own) const {
  const std::vector<std::int64_t> all = ranks ? state_of(*ranks).gather(own) : std::vector{own};
  return std::reduce(all.begin(), all.end());
}

}  // namespace kjit::quant
