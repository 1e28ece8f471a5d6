#include "quant/calibration.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/embedded.hpp"
#include "kernels_src/models/row_score.h"
#include "model/tensor_parallel/ranks_state.hpp"
#include "quant/expert_calibration.hpp"
#include "runtime/compiler_state.hpp"
#include "runtime/staging.hpp"

namespace kjit::quant {
namespace {

using Batch = Samples::Batch;

class Calibration {
 public:
  Calibration(const Compiler& compiler, const models::Checkpoint& checkpoint, const Samples& samples,
              ModelWriter& writer, const std::optional<Ranks>& ranks)
      : compiler_{compiler}, checkpoint_{checkpoint}, samples_{samples}, writer_{writer}, ranks_{ranks} {
    models::ComposedPlan{config_, compiler.arch(), DType::bf16, samples.longest}.compile(
        compiler);  // all at once
    arena_.add(original_, DType::bf16, {samples.tokens, config_.hidden});
    arena_.add(twin_, DType::bf16, original_.shape);
    arena_.add(scratch_, DType::bf16, {Samples::batch_tokens, config_.hidden});
    arena_.allocate(fmt::format("the hidden states of {} tokens", samples.tokens));
    Block block = block_of({}, {config_.lookup.table});
    for (const Batch& batch : samples.all)
      block.begin(batch, rows(original_, batch), [&] { block.chain.embed(); });
    copy(original_, twin_);
  }

  /// Gives the layer's error.
  double quantize(const models::Layer& layer) {
    seldom_experts_.emplace_back();
    for (auto first = layer.begin(); first != layer.end();) {
      auto end = std::find_if(first, layer.end(), std::mem_fn(&models::Step::adds)) + 1;
      // A block ends where the hidden state is all that later steps read of it.
      const auto is_own = [&](const models::Step& later) {
        return std::any_of(first, end - 1,
                           [&](const models::Step& own) { return !own.adds() && later.reads(own.output); });
      };
      while (std::any_of(end, layer.end(), is_own)) ++end;
      quantize_block({std::exchange(first, end), end}, static_cast<int>(&layer - config_.layers.data()));
    }
    const std::int64_t first = samples_.calibration_tokens;
    auto errors = context_.pool().allocate<float>(stream_, samples_.tokens - first);
    kernels_.kernel("relative_errors")
        .launch(stream_, {.grid = errors.size(), .block = 32}, original_.slice(0, first, first + 1).data,
                twin_.slice(0, first, first + 1).data, config_.hidden, errors.data());
    const std::vector<float> all = errors.to_host(stream_);
    return std::accumulate(all.begin(), all.end(), 0.0) / static_cast<double>(all.size());
  }

  void finish(QuantizeSummary& summary) {
    Block block = block_of({}, {config_.head.weight});
    summary.seldom_experts = seldom_experts_;
    summary.perplexity_before = perplexity(block, original_);
    if (writer_.shape_of(writer_.head()))
      round(block, config_.head.weight, {&writer_.head(), 1}, watch_norm(block, nullptr));
    summary.perplexity_after = perplexity(block, twin_);
  }

 private:
  /// What calibration has seen of a projection.
  struct Evidence {
    GramAccumulator gram;
    Buffer<float> of_outputs{};  // as in Pull
    Buffer<float> of_inputs{};
  };

  struct Saved {
    Buffer<std::uint8_t> memory;
    TensorView values;
  };

  /// What later layers need to make a layer's keys and values again.
  struct Loan {
    std::span<const models::Step> steps;  // up to its attention
    Saved original;
    Saved twin;
    Saved rounded{};  // its projection

    const models::Weight& projection() const { return steps.rbegin()[1].as<models::Projection>()->slabs[0]; }
  };

  Block block_of(std::span<const models::Step> steps, const std::vector<models::Weight>& more_weights = {},
                 std::span<const models::Step> lender = {}) const {
    return {compiler_, stream_, checkpoint_, samples_, steps, more_weights, lender};
  }

  static TensorView rows(const TensorView& all, const Batch& batch) {
    return all.slice(0, batch.first, batch.first + batch.tokens);
  }

  TensorView copy(const TensorView& from, const TensorView& to) const {
    stream_.copy(to.data, from.data, models::bytes_of(from));
    return models::shaped(to, from.shape);
  }

  Saved saved(const TensorView& values) const {
    Saved kept{context_.pool().allocate<std::uint8_t>(stream_, models::bytes_of(values)), values};
    kept.values.data = kept.memory.data();
    copy(values, kept.values);
    return kept;
  }

  /// Into the scratch, which either may be.
  TensorView subtract(const TensorView& a, const TensorView& b) const {
    const std::int64_t chunks = a.shape.elements() / 8;
    kernels_.kernel("subtract")
        .launch(stream_, {.grid = ceil_div(chunks, 256), .block = 256}, a.data, b.data, scratch_.data,
                chunks);
    return models::shaped(scratch_, a.shape);
  }

  Buffer<float> zeros(const Dims& shape) const {
    auto sums = context_.pool().allocate<float>(stream_, shape);
    stream_.fill(sums.data(), std::byte{0}, sums.bytes());
    return sums;
  }

  void advance(Block& block, const TensorView& hidden) const {
    for (const Batch& batch : samples_.all) block.advance(batch, rows(hidden, batch));
  }

  void quantize_block(std::span<const models::Step> steps, int layer) {
    const auto attention = std::ranges::find_if(steps, &models::Step::as<models::Attention>);
    const std::optional<int> lender =
        attention != steps.end() ? attention->as<models::Attention>()->lender : std::nullopt;
    const Loan* taken = lender ? &loans_.at(*lender) : nullptr;
    Block block = block_of(steps, {}, lender ? taken->steps : steps.first(0));
    const auto borrows = [&](const models::Attention* later) { return later->lender == layer; };
    if (attention == steps.end() || std::ranges::none_of(config_.ops_of<models::Attention>(), borrows))
      return round_block(block, taken);
    Loan loan{{steps.begin(), attention + 1}, saved(original_), saved(twin_)};
    round_block(block);
    loan.rounded = saved(block.weights[loan.projection()]);
    loans_.emplace(layer, std::move(loan));
  }

  void round_block(Block& block, const Loan* loan = nullptr) {
    const models::Layer& own = block.steps();
    std::map<const models::Step*, Evidence> early;
    for (const models::Step& step : own) {
      const models::Step* writer = models::writer_of(own, step.input);
      if (step.as<models::Projection>() != nullptr &&
          (writer == nullptr || writer->input == models::Value::hidden))
        early.emplace(&step, watch_norm(block, &step));
    }
    if (loan != nullptr) block.lender_hidden = loan->original.values;
    advance(block, original_);
    if (loan != nullptr) {
      block.lender_hidden = loan->twin.values;
      copy(loan->rounded.values, block.weights[loan->projection()]);
    }
    const auto round_all = [&](const models::Projection& op, Evidence evidence) {
      round(block, op.slabs[0], op.slabs[0]->parts, std::move(evidence));
    };
    for (const auto& [how, step, from, to, side] : block.plan.calls) {
      using Plan = models::ComposedPlan;
      if (std::ranges::none_of(own, [at = step](const models::Step& each) { return &each == at; })) continue;
      if (const auto* mix = std::get_if<Plan::Mix>(&how))
        seldom_experts_.back() = calibrate_experts(rounder_, block, *step, *mix, samples_, twin_);
      if (const auto* mla = std::get_if<Plan::AttendToLatents>(&how); mla != nullptr && mla->query)
        round_all(mla->query->step, watch_queries(block, *step, *mla));
      if (const auto* project = std::get_if<Plan::Project>(&how))
        round_all(project->step,
                  early.contains(step) ? std::move(early.extract(step).mapped()) : watch_later(block, *step));
    }
    advance(block, twin_);
  }

  Evidence watch_queries(Block& block, const models::Step& step,
                         const models::ComposedPlan::AttendToLatents& how) const {
    Evidence evidence{{compiler_, stream_, how.query->step.inputs}};
    for (const Batch& batch : samples_.calibration) {
      block.begin(batch, rows(twin_, batch), [&] {
        const TensorView x = block.chain.run_until(&step).slice(1, 0, how.query->step.inputs);
        (*how.normalize_query).execute(stream_, {x, block.weights[how.step.query_norm.weight], x});
        evidence.gram.add(stream_, x);
      });
    }
    return evidence;
  }

  /// For a projection of the hidden state's norm, before either hidden state has gone through the block.
  Evidence watch_norm(Block& block, const models::Step* step) const {
    Evidence evidence{{compiler_, stream_, config_.hidden}, {}, zeros({config_.hidden, config_.hidden})};
    for (const Batch& batch : samples_.calibration) {
      const TensorView wanted = copy(block.normalized(batch, rows(original_, batch), step), scratch_);
      const TensorView x = block.normalized(batch, rows(twin_, batch), step);
      evidence.gram.add(stream_, x);
      solver_.add_products(stream_, x, subtract(wanted, x), evidence.of_inputs.data());
    }
    return evidence;
  }

  /// For any other, once the original has gone through. If it adds to the hidden state, it
  /// can make up for all that that lacks.
  Evidence watch_later(Block& block, const models::Step& step) const {
    const auto& op = std::get<models::Projection>(step.op);
    Evidence evidence{{compiler_, stream_, op.inputs}, zeros({step.adds() ? op.outputs : 0, op.inputs})};
    for (const Batch& batch : samples_.calibration) {
      const TensorView hidden = copy(rows(twin_, batch), scratch_);
      block.begin(batch, hidden, [&] {
        const TensorView x = block.chain.run_until(&step);
        evidence.gram.add(stream_, x);
        if (!step.adds()) return;
        block.chain.finish();
        solver_.add_products(stream_, subtract(rows(original_, batch), hidden), x,
                             evidence.of_outputs.data());
      });
    }
    return evidence;
  }

  void round(const Block& block, const models::Weight& weight, std::span<const models::Source::Part> parts,
             Evidence evidence) const {
    rounder_.add_other_ranks(evidence.gram);
    for (Buffer<float>* sums : {&evidence.of_outputs, &evidence.of_inputs}) rounder_.add_other_ranks(*sums);
    rounder_.round(
        block.weights[weight], parts, evidence.gram,
        {evidence.of_outputs.size() > 0 ? evidence.of_outputs.data() : nullptr, evidence.of_inputs.data()});
  }

  double perplexity(Block& block, const TensorView& hidden) const {
    constexpr int most_rows = 512;
    const Kernel score_rows = compiler_.compile(models::logits_program(config_)).kernel("score_rows");
    auto logits =
        context_.pool().allocate<float>(stream_, {most_rows, models::padded_rows(config_.vocabulary)});
    auto next = context_.pool().allocate<int>(stream_, most_rows);
    double loss = 0;
    std::size_t predicted = 0;
    for (const Batch& batch : samples_.held_out) {
      const TensorView features = block.normalized(batch, rows(hidden, batch), nullptr);
      std::int64_t start = 0;
      for (const std::span<const int> tokens : batch.sequences) {
        for (std::int64_t done = 0; done + 1 < std::ssize(tokens); done += most_rows) {
          const std::int64_t count = std::min<std::int64_t>(most_rows, std::ssize(tokens) - 1 - done);
          auto scores = context_.pool().allocate<device::RowScore>(stream_, count);
          stream_.copy(next.data(), &tokens[done + 1], count * sizeof(int));
          block.chain.project_logits(features.slice(0, start + done, start + done + count),
                                     logits.view().slice(0, 0, count));
          score_rows.launch(stream_, {.grid = count, .block = device::score_threads}, logits.data(),
                            logits.data(), next.data(), scores.data());
          for (const device::RowScore& score : scores.to_host(stream_)) loss -= score.log_prob;
          predicted += count;
        }
        start += std::ssize(tokens);
      }
    }
    if (!std::isfinite(loss)) fail<Error>("the held-out logits are not finite, as from a weight that is not");
    return std::exp(loss / static_cast<double>(std::max<std::size_t>(predicted, 1)));
  }

  const Compiler& compiler_;
  const models::Checkpoint& checkpoint_;
  const models::ModelConfig& config_ = checkpoint_.config();
  const Samples& samples_;
  ModelWriter& writer_;
  const std::optional<Ranks>& ranks_;
  Context context_ = context_of(compiler_, "quantize");
  Solver solver_{context_};
  std::shared_ptr<Staging> staging_ = Staging::of(context_);  // kept for the blocks' loads
  Module kernels_ = compiler_.compile(jit::embedded_program("kjit/quant/streams.cuh"));
  models::Arena arena_{context_};
  const Stream& stream_ = arena_.stream;
  PartRounder rounder_{compiler_, solver_, stream_, writer_, ranks_};
  std::vector<std::vector<int>> seldom_experts_;
  std::map<int, Loan> loans_;  // by layer
  TensorView original_;
  TensorView twin_;
  TensorView scratch_;
};

}  // namespace

QuantizeSummary calibrate(const Compiler& compiler, const models::Checkpoint& checkpoint,
                          const Samples& samples, ModelWriter& writer, const QuantizeOptions& options) {
  const std::vector<models::Layer>& layers = checkpoint.config().layers;
  Calibration calibration{compiler, checkpoint, samples, writer, options.ranks};
  QuantizeSummary summary{{}, samples.all_ranks_tokens, samples.tokens - samples.calibration_tokens};
  for (const models::Layer& layer : layers) {
    summary.layer_errors.push_back(calibration.quantize(layer));
    if (options.progress)
      options.progress(static_cast<int>(summary.layer_errors.size()), static_cast<int>(layers.size()));
  }
  calibration.finish(summary);
  if (options.ranks) state_of(*options.ranks).require_sound();
  return summary;
}

}  // namespace kjit::quant
