#include <algorithm>

#include "core/fail.hpp"
#include "engine/megakernel/projection_writer.hpp"
#include "ops/experts/route_experts.hpp"
#include "ops/program_of.hpp"

namespace kjit::models {
namespace {

using mega::Phase;

constexpr int least_width = 32;
constexpr int most_early_bytes = 80 << 10;  // for a block; more delay the exchanges

class MoeWriter {
 public:
  MoeWriter(ListWriter& list, ProjectionWriter& projections, const Moe& step)
      : list_{list}, projections_{projections}, step_{step} {
    if (step.width % least_width != 0)
      fail<Unavailable>("it takes experts whose width is a multiple of {}, and the model has {}",
                        least_width, step.width);
    if (step.shared && step.gate && !step.shared->expand.applies_gate())
      fail<Unavailable>("it takes a shared expert whose gate and up projections have one format");
  }

  void write() {
    project(step_.router, Phase::route, {}, [&](Entry& /*entry*/, const ProductPlan& plan) {
      list_.need_packets(mega::routed_channel, plan.first_output + plan.outputs);
      return "SentLogits<Config>";
    });
    if (step_.shared) {
      project(step_.shared->expand, Phase::none, {}, [&](Entry& entry, const ProductPlan& plan) {
        return send(entry, plan, mega::inner_channel, inner_);
      });
    }
    ++list_.made.phases;

    if (step_.shared) {
      project(
          step_.shared->contract, Phase::mlp_in, {.inner = inner_},
          [&](Entry& entry, const ProductPlan& plan) { return send(entry, plan, mega::shared_channel, 0); });
    }
    choose(step_.shared ? Phase::none : Phase::mlp_in);
    project(gate_up_, Phase::none, {.routed = true, .age = 2}, [&](Entry& entry, const ProductPlan& plan) {
      return fmt::format("Weighted<Config, {}>", projections_.hands_over(gate_up_, down_)
                                                     ? projections_.hand_over(entry, plan, down_)
                                                     : send(entry, plan, mega::inner_channel, 0));
    });
    ++list_.made.phases;

    project(down_, Phase::mlp_out, {.routed = true, .inner = 0},
            [&](Entry& entry, const ProductPlan& /*plan*/) {
              projections_.add_residual(entry);
              entry.spec.set("experts", step_.routing.experts)
                  .set("shared_gated", step_.shared && step_.shared->gated);
              return step_.shared ? "AddedWithShared<Config>" : "AddedOutputs<Config>";
            });
    projections_.end_step();
  }

 private:
  /// `add_outputs(entry, plan)` gives the type of the outputs that it has added.
  void project(const Projection& step, Phase name, const ProjectionWriter::Wiring& wiring,
               const auto& add_outputs) {
    projections_.project(step, name, wiring,
                         [&](Entry& entry, const ProductPlan& plan, const std::string& product) {
                           return fmt::format("Project<{}, {}>", product, add_outputs(entry, plan));
                         });
  }

  /// Into a channel, from its element `first` on.
  std::string send(Entry& entry, const ProductPlan& plan, int channel, int first) {
    entry.spec.set("to", channel).set("first_output", first + plan.first_output);
    list_.need_packets(channel, (first + plan.first_output + plan.outputs) / 2);
    return "SentOutputs<Config>";
  }

  ProductPlan plan_of(const Projection& step, bool routed) const {
    return ProductPlan::of(step, list_.shape.blocks, list_.shape.width, routed)[0];
  }

  void choose(Phase name) {
    Entry entry;
    const ops::ConfigWriter writer{entry.spec};
    ops::Definition<RouteExpertsSpec>::fields(step_.routing, writer);
    entry.spec.set("name", static_cast<int>(name))
        .set("takers", std::max(plan_of(gate_up_, true).takers(), plan_of(down_, true).takers()));
    entry.add(
        mega::ChoiceOperands{static_cast<const float*>(list_.place(step_.bias)), describe_next(entry.spec)});
    list_.emit("Choose<Config>", entry);
    list_.made.top_k = std::max(list_.made.top_k, step_.routing.top_k);
  }

  /// Memory would idle until the choice, so each block brings in the start of its share of the next layer.
  const unsigned char* describe_next(Config& spec) const {
    const auto* next = list_.next_projection();
    if (next == nullptr) {
      spec.set("early_bytes", 0).set("early_pitch", 0).set("early_blocks", 0);
      return nullptr;
    }
    const ProductPlan plan = plan_of(*next, false);
    const Source& matrix = *next->slabs[0];
    const auto pitch = static_cast<int>(matrix.bytes() / matrix.shape[0] * plan.outputs_per_block);
    spec.set("early_bytes", std::min(pitch, most_early_bytes))
        .set("early_pitch", pitch)
        .set("early_blocks", plan.outputs / plan.outputs_per_block);
    return static_cast<const unsigned char*>(list_.place(next->slabs[0]));
  }

  ListWriter& list_;
  ProjectionWriter& projections_;
  const Moe& step_;
  int inner_ = step_.routing.top_k * step_.width;
  Projection gate_up_{{step_.gate_up}, step_.gate_up_bias, list_.config.hidden, inner_, step_.gate, {}, step_.change};
  Projection down_{{step_.down}, step_.down_bias, inner_, list_.config.hidden};
};

}  // namespace

void ProjectionWriter::write(const Moe& step) { MoeWriter{list_, *this, step}.write(); }

}  // namespace kjit::models
