#include "models/engines/composed_engine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "runtime/kernel_chain.hpp"

namespace kjit::models {

ComposedEngine::ComposedEngine(const ModelConfig& its_config, const DeviceWeights& its_weights,
                               const CacheLayout& its_layout)
    : config{its_config},
      weights{its_weights},
      layout{its_layout},
      chain_{arena,
             {config, plan, weights, memory, layout},
             std::max(layout.chunk, inputs_.largest(true).tokens)} {
  const int rows = inputs_.largest(true).tokens;
  arena.add(step_features_, DType::bf16, {rows, config.hidden});
  arena.add(step_logits_, DType::f32, {rows, padded_rows(config.vocabulary)});
  arena.allocate(fmt::format("a cache of {} tokens in {} sequences", layout.tokens, layout.sequences));
  plan.compile(weights.compiler);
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
  const bool single_tokens = pass.tokens == std::ssize(pass.pieces);
  const bool all_wanted = whole && rows_.logits.shape[0] == pass.tokens;
  const BatchShape shape = inputs_.shape_of(pass, single_tokens);
  memory.prepare(pass);
  inputs_.upload(pass, shape);
  if (single_tokens && all_wanted) return decode(shape);

  const TensorView features = chain_.run(inputs_.view(shape));
  if (all_wanted || (whole && pass.pieces.size() == 1))
    return chain_.project_logits(features.slice(0, pass.tokens - rows_.logits.shape[0], pass.tokens),
                                 rows_.logits);
  gather(pass, features);
  if (pass.last) chain_.project_logits(rows_.features, rows_.logits);
}

void ComposedEngine::decode(const BatchShape& shape) {
  if (!graphs_.contains(shape)) {
    graphs_.emplace(shape, detail::KernelChain::record(stream(), [&] {
                      chain_.project_logits(chain_.run(inputs_.view(shape)),
                                            step_logits_.slice(0, 0, shape.tokens));
                    }));
  }
  graphs_.at(shape).launch(stream());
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
