#include "models/engines/composed_engine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/log.hpp"
#include "core/math.hpp"
#include "models/ranks/ranks_state.hpp"
#include "runtime/kernel_chain.hpp"

namespace kjit::models {
namespace {

/// A larger batch takes the GPU longer than its launches take the host.
constexpr int most_in_graph = 256;

}  // namespace

ComposedEngine::ComposedEngine(const ModelConfig& its_config, const DeviceWeights& its_weights,
                               const CacheLayout& its_layout)
    : config{its_config},
      weights{its_weights},
      layout{its_layout},
      chain_{arena,
             {config, plan, weights, memory, layout},
             std::max(layout.chunk, inputs_.largest(true).tokens)} {
  const int rows = inputs_.largest(true).tokens;
  arena.add(drawn_, DType::i32, {rows});
  arena.add(step_features_, DType::bf16, {rows, config.hidden});
  arena.add(step_logits_, DType::f32, {rows, padded_rows(config.vocabulary)});
  arena.allocate(fmt::format("a cache of {} tokens in {} sequences", layout.tokens, layout.sequences));
  plan.compile(weights.compiler);
  take_drawn_ = plan.token_kernels->kernel("take_drawn");
  chain_.allocate_workspace(arena,
                            {inputs_.view(inputs_.largest(true)), inputs_.view(inputs_.largest(false))});
}

ConstTensorView ComposedEngine::begin_batch(int logit_rows) {
  Rows rows{shaped(step_features_, {logit_rows, config.hidden}),
            shaped(step_logits_, {logit_rows, step_logits_.shape[1]})};
  if (logit_rows > step_logits_.shape[0]) {
    const std::int64_t bytes = bytes_of(rows.logits) + bytes_of(rows.features);
    if (std::cmp_less(more_rows_.size(), bytes))
      more_rows_ = arena.buffer(bytes, fmt::format("{} rows of logits", logit_rows));
    rows.logits.data = more_rows_.data();
    rows.features.data = more_rows_.data() + bytes_of(rows.logits);
  }
  rows_ = rows;
  return rows.logits.slice(1, 0, config.vocabulary);
}

void ComposedEngine::run(const Pass& pass) {
  const bool whole = pass.first && pass.last;
  const bool all_wanted = whole && rows_.logits.shape[0] == pass.tokens;
  const auto singles =
      static_cast<int>(std::ranges::find_if(pass.pieces, [](const Piece& piece) { return piece.count > 1; }) -
                       pass.pieces.begin());
  memory.prepare(pass);
  if (all_wanted && singles == pass.tokens && singles <= most_in_graph)
    return decode(upload(pass, inputs_.padded_shape_of(pass)));

  const DeviceBatch batch = upload(pass, BatchInputs::shape_of(pass, singles));
  const TensorView features = chain_.run(batch);
  if (all_wanted || (whole && pass.pieces.size() == 1))
    return chain_.project_logits(features.slice(0, pass.tokens - rows_.logits.shape[0], pass.tokens),
                                 rows_.logits);
  gather(pass, features);
  if (pass.last) chain_.project_logits(rows_.features, rows_.logits);
}

DeviceBatch ComposedEngine::upload(const Pass& pass, const BatchShape& shape) {
  constexpr int threads = 256;
  DeviceBatch batch = inputs_.view(shape);
  inputs_.upload(pass, shape);
  if (std::ranges::count(pass.pieces, nullptr, &Piece::tokens) == 0) return batch;
  if (config.ranks) state_of(*config.ranks).copy_first(drawn_, stream());
  take_drawn_->launch(stream(), {.grid = ceil_div(pass.tokens, threads), .block = threads}, batch.tokens.data,
                      pass.tokens, drawn_.data);
  return batch;
}

void ComposedEngine::decode(const DeviceBatch& batch) {
  const BatchShape& shape = batch.shape;
  const auto work = [&] { chain_.project_logits(chain_.run(batch), step_logits_.slice(0, 0, shape.tokens)); };
  detail::RanksState* ranks = config.ranks ? &state_of(*config.ranks) : nullptr;
  if (ranks != nullptr && !ranks->can_be_captured()) return work();
  if (!graphs_.contains(shape) && !has_room_for_graphs_) return work();
  try {
    if (!graphs_.contains(shape))  // only the driver's capture sees NCCL's launches
      graphs_.emplace(shape, ranks != nullptr ? Graph::capture(stream(), work)
                                              : detail::KernelChain::record(stream(), work));
    if (ranks != nullptr) ranks->require_sound();
    graphs_.at(shape).launch(stream());
  } catch (const OutOfMemory& error) {  // a graph takes some of the driver's memory, and only saves time
    log::warn("new sizes of batch run without a graph, since the GPU is full: {}", error.what());
    graphs_.erase(shape);
    has_room_for_graphs_ = false;
    return work();
  }
  if (ranks != nullptr) ranks->watch(stream());
}

/// Rows that are neighbours on both sides go in one copy.
void ComposedEngine::gather(const Pass& pass, const TensorView& features) const {
  struct Run {
    int from;
    int to;
    int count;
  };
  std::vector<Run> runs;
  int end = 0;
  for (const Piece& piece : pass.pieces) {
    end += piece.count;
    const Run next{end - piece.wanted, piece.first_row, piece.wanted};
    if (!runs.empty() && runs.back().from + runs.back().count == next.from &&
        runs.back().to + runs.back().count == next.to) {
      runs.back().count += next.count;
    } else if (next.count > 0) {
      runs.push_back(next);
    }
  }
  for (const auto& [from, to, count] : runs) {
    const TensorView source = features.slice(0, from, from + count);
    stream().copy(rows_.features.slice(0, to, to + count).data, source.data, bytes_of(source));
  }
}

}  // namespace kjit::models
