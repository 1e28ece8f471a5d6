#include "engine/composed/engine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/log.hpp"
#include "core/math.hpp"
#include "engine/composed/side_by_side.hpp"
#include "model/tensor_parallel/ranks_state.hpp"
#include "runtime/kernel_chain.hpp"

namespace kjit::models {
namespace {

/// A larger batch takes the GPU longer than its launches take the host.
constexpr int most_in_graph = 256;

}  // namespace

ComposedEngine::ComposedEngine(const DeviceBuffers& buffers) : buffers_{buffers} {
  arena_.allocate(fmt::format("the scratch of a chunk of {} tokens", layout_.chunk));
  plan_.compile(buffers.weights.compiler);
  chain_.allocate_workspace(arena_, inputs_);
  for (const Attention* step : config_.ops_of<Attention>()) {
    if (step->sees_all_before() && !layout_.batch_invariant &&
        buffers.weights.compiler.arch() >= Arch::sm_90a)
      overlapped_ = step;
  }
}

void ComposedEngine::run(const Pass& pass) {
  const DeviceBuffers::Rows& rows = buffers_.batch;
  const bool whole = pass.first && pass.last;
  const bool all_wanted = whole && (rows.logits.shape[0] == pass.tokens || !config_.head.weight);
  if (all_wanted && pass.decodes() && pass.tokens <= std::min(most_in_graph, layout_.rows))
    return decode(upload(pass, inputs_.padded_shape_of(pass)));

  const DeviceBatch batch = upload(pass, inputs_.shape_of(pass));
  const TensorView features = chain_.run(batch);
  if (all_wanted || (whole && pass.pieces.size() == 1))
    return chain_.project_logits(features.slice(0, pass.tokens - rows.logits.shape[0], pass.tokens),
                                 rows.logits);
  gather(pass, features);
  if (pass.last) chain_.project_logits(rows.features, rows.logits);
}

DeviceBatch ComposedEngine::upload(const Pass& pass, BatchShape shape) {
  if (overlapped_ != nullptr && shape.singles > 0)
    shape.aside = multiprocessors_aside(pass, *overlapped_, layout_, arena_.context.device().multiprocessors);
  DeviceBatch batch = inputs_.view(shape);
  inputs_.upload(pass, shape);
  if (pass.has_drawn_ids())
    chain_.launch("take_drawn", OpChain::threads_for(shape.sequences), batch.as_params(),
                  buffers_.drawn.data);
  return batch;
}

void ComposedEngine::decode(const DeviceBatch& batch) {
  const BatchShape& shape = batch.shape;
  const auto work = [&] {
    chain_.project_logits(chain_.run(batch), buffers_.step.logits.slice(0, 0, shape.tokens));
  };
  detail::RanksState* ranks = config_.ranks ? &state_of(*config_.ranks) : nullptr;
  if (ranks != nullptr && !ranks->can_be_captured()) return work();
  if (!graphs_.contains(shape) && !has_room_for_graphs_) return work();
  try {
    if (!graphs_.contains(shape))  // only the driver's capture sees NCCL's launches
      graphs_.emplace(shape, ranks != nullptr ? Graph::capture(stream_, work)
                                              : detail::KernelChain::record(stream_, work));
    if (ranks != nullptr) ranks->require_sound();
    graphs_.at(shape).launch(stream_);
  } catch (const OutOfMemory& error) {  // a graph takes some of the driver's memory, and only saves time
    log::warn("new sizes of batch run without a graph, since the GPU is full: {}", error.what());
    graphs_.erase(shape);
    has_room_for_graphs_ = false;
    return work();
  }
  if (ranks != nullptr) ranks->watch(stream_);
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
    stream_.copy(buffers_.batch.features.slice(0, to, to + count).data, source.data, bytes_of(source));
  }
}

}  // namespace kjit::models
