#include <algorithm>

#include "core/fail.hpp"
#include "engine/megakernel/projection_writer.hpp"
#include "ops/experts/route_experts.hpp"
#include "ops/program_of.hpp"

namespace kjit::models {
namespace {

using mega::Phase;

constexpr int most_early_bytes = 80 << 10;  // for a block; more delay the exchanges

class MoeWriter {
 public:
  MoeWriter(ListWriter& list, ProjectionWriter& projections, const Moe& step)
      : list_{list}, projections_{projections}, step_{step} {
    if (step.width % mega::slice_inputs != 0)
      fail<Unavailable>("it takes experts whose width is a multiple of {}, and the model has {}",
                        int{mega::slice_inputs}, step.width);
    if (step.shared && !step.shared->expand.applies_gate())
      fail<Unavailable>("it takes a shared expert whose gate and up projections have one format");
  }

  void write() {
    project(step_.router, Phase::route, {}, "SentLogits", [&](Entry& /*entry*/, const ProductPlan& plan) {
      list_.need_packets(mega::routed_channel, plan.first_output + plan.outputs);
    });
    if (step_.shared) send(step_.shared->expand, Phase::none, {}, mega::inner_channel, inner_);
    ++list_.made.phases;

    if (step_.shared) send(step_.shared->contract, Phase::mlp_in, {.inner = inner_}, mega::shared_channel, 0);
    choose(step_.shared ? Phase::none : Phase::mlp_in);
    send(gate_up_, Phase::none, {.routed = true, .age = 2}, mega::inner_channel, 0, "WeightedOutputs");
    ++list_.made.phases;

    project(down_, Phase::mlp_out, {.routed = true, .inner = 0},
            step_.shared ? "AddedWithShared" : "AddedOutputs",
            [&](Entry& entry, const ProductPlan& /*plan*/) {
              projections_.add_residual(entry);
              entry.spec.set("experts", step_.routing.experts)
                  .set("shared_gated", step_.shared && step_.shared->gated);
            });
    projections_.end_step();
  }

 private:
  void project(const Projection& step, Phase name, const ProjectionWriter::Wiring& wiring,
               std::string_view outputs, const auto& describe) {
    projections_.project(step, name, wiring,
                         [&](Entry& entry, const ProductPlan& plan, const std::string& product) {
                           describe(entry, plan);
                           return fmt::format("Project<{}, {}<Config>>", product, outputs);
                         });
  }

  /// Into a channel, from its element `first` on.
  void send(const Projection& step, Phase name, const ProjectionWriter::Wiring& wiring, int channel,
            int first, std::string_view outputs = "SentOutputs") {
    project(step, name, wiring, outputs, [&](Entry& entry, const ProductPlan& plan) {
      entry.spec.set("to", channel).set("first_output", first + plan.first_output);
      list_.need_packets(channel, (first + plan.first_output + plan.outputs) / 2);
    });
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
  Projection gate_up_{{step_.gate_up}, nullptr, list_.config.hidden, inner_, step_.gate};
  Projection down_{{step_.down}, nullptr, inner_, list_.config.hidden};
};

}  // namespace

void ProjectionWriter::write(const Moe& step) { MoeWriter{list_, *this, step}.write(); }

}  // namespace kjit::models
